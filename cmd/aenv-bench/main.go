// Command aenv-bench measures aenv beside its baselines.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"aenv/bench"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := bench.Command().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "aenv-bench:", err)
		os.Exit(1)
	}
}
