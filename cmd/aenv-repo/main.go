// Command aenv-repo manages a snapshot repository, without a server or privileges.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"
	"time"
)

const (
	exitFailure = 1
	exitUsage   = 2
	exitSignal  = 128 // plus the signal's number, as a shell reports it

	// grace is how long an interrupted command may take to clean up. One that
	// is blocked on a pipe or a hung mount never would.
	grace = 2 * time.Second

	// gcPercent keeps the heap near what is live. Most of that is buffers, which cost a collection nothing.
	gcPercent = 25
)

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	os.Exit(run())
}

func run() int {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	done := make(chan int, 1)
	go func() { done <- execute(ctx) }()

	select {
	case code := <-done:
		return code
	case sig := <-signals:
		signal.Stop(signals)
		cancel()
		select {
		case code := <-done:
			if code == 0 {
				return 0
			}
		case <-time.After(grace):
		}
		complain("interrupted")
		return exitSignal + int(sig.(syscall.Signal))
	}
}

func execute(ctx context.Context) int {
	cmd, err := newRoot().ExecuteContextC(ctx)
	switch {
	case err == nil:
		return 0
	case ctx.Err() != nil:
		return exitFailure
	case errors.As(err, &failure{}):
		complain(err.Error())
		return exitFailure
	}
	complain(fmt.Sprintf("%s; see '%s --help'", strings.Join(strings.Fields(err.Error()), " "), cmd.CommandPath()))
	return exitUsage
}

// failure is the error of a command that ran. Any other error is one of usage.
type failure struct{ error }

func complain(message string) {
	fmt.Fprintln(os.Stderr, "aenv-repo:", printable(strings.ReplaceAll(message, "\n", "; ")))
}
