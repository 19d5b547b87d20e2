// Package session joins this process's stdin, stdout and stderr to a command in a sandbox.
package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"aenv/cmd/aenv/internal/ui"
	"aenv/runtime/guest"
)

const (
	exitSignal = 128 // plus the signal's number, as a shell reports it

	// So many interrupts within insistTime kill a command that ignores them.
	insistCount = 3
	insistTime  = 2 * time.Second

	signalTime = 2 * time.Second
	// mendTime is how long a broken connection is tried again.
	mendTime  = 30 * time.Second
	mendEvery = 250 * time.Millisecond
)

// Session is one command. Its Stdin says whether ours is passed on.
type Session struct {
	Daemon  *guest.Daemon
	Command guest.Command
	// Terminal runs the command on a terminal, which follows ours if we have one.
	Terminal bool
	// Started is called once the command runs, and takes Interrupts.
	Started    func()
	Interrupts <-chan syscall.Signal
	// Gone returns an error once the sandbox is known not to run.
	Gone func(context.Context) error
}

// leave ends a session from our side, with a last signal for the command.
type leave struct{ signal, reported syscall.Signal }

func (l leave) Error() string { return l.reported.String() }

// Run returns the command's exit code as a shell would report it. If it returns
// before the command ends, it hangs up on it. Our terminal is left as it was.
func (s Session) Run(ctx context.Context) (int, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// By default a closed stdout would kill us, and the command would run on.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	defer signal.Reset(syscall.SIGPIPE)

	var stdout io.Writer = os.Stdout
	var t *terminal
	if s.Terminal {
		var err error
		if t, err = openTerminal(&s.Command); err != nil {
			return 0, err
		}
		defer t.close()
		stdout = t
	}
	p, err := s.Daemon.Start(ctx, s.Command)
	if err != nil {
		return 0, err
	}
	pid := p.PID
	s.Started()
	go s.passInterrupts(ctx, cancel, pid)
	if s.Terminal {
		go t.follow(ctx, s.Daemon, pid)
		go s.passKeys(ctx, cancel, pid, t.isRaw())
	} else if s.Command.Stdin {
		go s.passStdin(ctx, cancel, pid)
	}

	var exit guest.Exit
	ended := make(chan error, 1)
	go func() { // a write to a full pipe does not heed ctx
		var err error
		exit, err = s.wait(ctx, p, stdout)
		ended <- err
	}()
	select {
	case err = <-ended:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil && exit.Cause != "" && !s.Terminal {
		fmt.Fprintf(os.Stderr, "aenv: the command was killed: %s\n", ui.Printable(exit.Cause))
	}
	switch {
	case err == nil && exit.Code < 0:
		return exitSignal + int(exit.Signal), nil
	case err == nil:
		return exit.Code, nil
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	}
	if l, ok := errors.AsType[leave](err); ok {
		s.signal(ctx, pid, l.signal)
		return exitSignal + int(l.reported), nil
	}
	if s.Gone(ctx) == nil { // a signal would wake a sandbox that resumes on traffic
		s.signal(ctx, pid, syscall.SIGHUP)
	}
	return 0, err
}

// wait follows a command to its end, past broken connections. It fails if output
// has been lost meanwhile, unless that was a terminal's.
func (s Session) wait(ctx context.Context, p *guest.Process, stdout io.Writer) (guest.Exit, error) {
	for {
		exit, err := p.Wait(stdout, os.Stderr)
		if local, ok := errors.AsType[*os.PathError](err); ok && errors.Is(local, syscall.EPIPE) {
			return exit, leave{syscall.SIGHUP, syscall.SIGPIPE}
		} else if ok || err == nil {
			return exit, err
		}
		if p, err = s.mend(ctx, p, err); err != nil {
			return exit, err
		}
	}
}

func (s Session) mend(ctx context.Context, old *guest.Process, broken error) (*guest.Process, error) {
	for deadline := time.Now().Add(mendTime); time.Now().Before(deadline); {
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(mendEvery):
		}
		if err := s.Gone(ctx); err != nil {
			return nil, err
		}
		p, err := old.Reattach(ctx)
		if err == nil && (s.Terminal || p.Lost == 0) {
			return p, nil
		} else if err == nil {
			p.Close()
			return nil, fmt.Errorf("the connection to the command broke, and %d bytes of its output were lost: %w", p.Lost, broken)
		} else if errors.Is(err, guest.ErrNotFound) {
			break
		}
	}
	return nil, fmt.Errorf("the connection to the command broke: %w", broken)
}

func (s Session) signal(ctx context.Context, pid int, sig syscall.Signal) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), signalTime)
	defer cancel()
	_ = s.Daemon.Signal(ctx, pid, sig) // the command may just have ended
}

func (s Session) passInterrupts(ctx context.Context, end context.CancelCauseFunc, pid int) {
	var times []time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case sig := <-s.Interrupts:
			if times = append(times, time.Now()); len(times) >= insistCount && time.Since(times[len(times)-insistCount]) < insistTime {
				end(leave{syscall.SIGKILL, sig})
				return
			}
			go func() { _ = s.Daemon.Signal(ctx, pid, sig) }() // the command may just have ended
		}
	}
}
