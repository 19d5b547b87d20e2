// Package command holds aenv's commands.
package command

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"aenv/cmd/aenv/internal/ui"
)

const (
	exitFailure   = 1
	exitUsage     = 2
	exitExec      = 125 // a failure of exec's own, apart from its command's
	exitNoProgram = 127
	exitSignal    = 128 // plus the signal's number, as a shell reports it

	// grace is how long an interrupted command may take to clean up. One that
	// is blocked on a pipe never would.
	grace = 3 * time.Second
)

// Main runs the process's command line, and returns its exit code.
func Main(version string) int {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	a := &app{interrupts: make(chan syscall.Signal, 4)}
	done := make(chan int, 1)
	go func() { done <- a.execute(ctx, version) }()

	for {
		select {
		case code := <-done:
			return code
		case received := <-signals:
			sig := received.(syscall.Signal)
			if a.passOn(sig) {
				continue
			}
			cancel()
			select {
			case code := <-done:
				if code == 0 {
					return 0
				}
			case <-time.After(grace):
			}
			say("aenv: interrupted")
			return exitSignal + int(sig)
		}
	}
}

// passOn gives Ctrl-C and Ctrl-\ to the command that runs in a sandbox, if there is one.
func (a *app) passOn(sig syscall.Signal) bool {
	if !a.attached.Load() || sig != syscall.SIGINT && sig != syscall.SIGQUIT {
		return false
	}
	select {
	case a.interrupts <- sig:
		return true
	default:
		return false
	}
}

func (a *app) execute(ctx context.Context, version string) int {
	cmd, err := a.root(version).ExecuteContextC(ctx)
	if err == nil {
		return 0
	} else if ctx.Err() != nil {
		return exitFailure
	}
	if f, ran := errors.AsType[failure](err); ran {
		if f.cause != nil {
			a.complain(f.cause)
		}
		return f.code
	}
	say("aenv: %s; see '%s --help'", strings.Join(strings.Fields(err.Error()), " "), cmd.CommandPath())
	return exitUsage
}

// failure is how a command that ran ended. Any other error is one of usage.
type failure struct {
	code  int
	cause error // nil if all has been said
}

func (f failure) Error() string { return fmt.Sprint("exit status ", f.code) }

// misuse is an error of usage that a command finds once it runs.
type misuse struct{ error }

func misusef(format string, args ...any) error { return misuse{fmt.Errorf(format, args...)} }

// say writes a line to stderr.
func say(format string, args ...any) {
	fmt.Fprintln(os.Stderr, ui.Printable(fmt.Sprintf(format, args...)))
}
