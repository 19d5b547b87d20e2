package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"

	"aenv/server/api"
	"aenv/server/client"
)

// must stands in for a program's own handling of errors.
func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}

// This sets a sandbox up, and reads its file in two forks. It needs the variables that a node prints.
func Example() {
	ctx := context.Background()
	c := client.New(os.Getenv("E2B_API_URL"), os.Getenv("E2B_API_KEY"), client.WithSandboxURL(os.Getenv("E2B_SANDBOX_URL")))
	defer c.Close()
	remove := func(sandbox api.Sandbox) {
		if err := c.Delete(ctx, sandbox.SandboxID); err != nil {
			log.Print(err)
		}
	}

	source := must(c.Create(ctx, api.NewSandbox{TemplateID: "base"}))
	defer remove(source)
	must(c.Run(ctx, source, "echo set up once >task.txt"))

	for _, child := range must(c.Fork(ctx, source.SandboxID, api.Fork{Count: new(int64(2))})) {
		if child.Error != nil { // each child starts or fails by itself
			log.Print(child.Error)
			continue
		}
		result := must(c.Run(ctx, *child.Sandbox, "cat task.txt"))
		fmt.Print(result.ExitCode, " ", result.Stdout)
		remove(*child.Sandbox)
	}
}

// After a call to a sandbox has failed, its ending says whether the rollout may be scored.
func ExampleClient_Ending() {
	c := client.New(os.Getenv("E2B_API_URL"), os.Getenv("E2B_API_KEY"))
	defer c.Close()

	ending, err := c.Ending(context.Background(), "x3kq7w2m5rbzt4ynd6fh")
	switch refusal, ok := errors.AsType[*api.Error](err); {
	case ok && refusal.Code == http.StatusConflict:
		fmt.Println("it has not ended")
	case err != nil:
		log.Print(err)
	case ending.Infrastructure:
		fmt.Println("drop the rollout:", ending.Message)
	default:
		fmt.Println("score the rollout, which ended as", ending.Reason)
	}
}
