package docker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"github.com/moby/moby/api/types/container"

	"aenv/internal/wait"
	"aenv/runtime/guest"
)

const (
	exitCannotRun, exitNoProgram, exitFailed = 126, 127, 128
	exitKilled                               = 128 + int(syscall.SIGKILL)

	// A broken stream is tried again after pauses that grow from the first to the longest.
	firstMend, longestMend = 50 * time.Millisecond, 30 * time.Second
)

// command returns what runs argv in the container, with further variables.
func (s state) command(argv, env []string, terminal bool, size [2]uint) guest.Command {
	cmd := guest.Command{Args: argv, User: s.user(), Dir: s.dir(), Env: variables(overlay(s.Config.Env, env))}
	if _, set := cmd.Env["HOSTNAME"]; !set && s.Config.Hostname != "" {
		cmd.Env["HOSTNAME"] = s.Config.Hostname
	}
	if terminal {
		if cmd.Terminal = (&guest.Size{Rows: int(size[0]), Cols: int(size[1])}); size[0] == 0 || size[1] == 0 {
			cmd.Terminal = &guest.Size{Rows: 24, Cols: 80}
		}
	}
	return cmd
}

// startFailure words an error as Docker does, since its client picks an exit code by those words.
func startFailure(program string, err error) (code int, message string) {
	switch message = messageOf(err); {
	case errors.Is(err, guest.ErrNoProgram):
		return exitNoProgram, fmt.Sprintf("exec: %q: executable file not found in $PATH: %s", program, message)
	case errors.Is(err, guest.ErrUnknownUser), strings.Contains(message, "permission denied"), strings.Contains(message, "exec format error"):
		return exitCannotRun, fmt.Sprintf("exec: %q: %s", program, message)
	}
	return exitFailed, message
}

func codeOf(exit guest.Exit) int {
	if exit.Code < 0 {
		return 128 + int(exit.Signal)
	}
	return exit.Code
}

// shell runs a script as root, with the image's shell or the guest's stand-in. Its arguments begin with $0.
func (b *box) shell(script string, args ...string) error {
	p, err := b.daemon.Start(b.ctx, guest.Command{Args: append([]string{"/bin/sh", "-c", script}, args...), User: "root", Dir: "/"})
	if err != nil {
		return err
	}
	said := &strings.Builder{}
	exit, err := b.follow(&stream{Process: p, attached: true}, nil, said, nil)
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("the container's shell ended with %d: %.500s", codeOf(exit), said)
	}
	return err
}

// stream is a process as it is followed now.
type stream struct {
	*guest.Process
	attached bool
}

// follow copies a process's output to its end, past pauses and restarts of the node. A poke ends a
// pause between tries. If the process is lost, it counts as killed, and the error says why.
func (b *box) follow(s *stream, stdout, stderr io.Writer, poke <-chan struct{}) (guest.Exit, error) {
	lost := guest.Exit{Code: exitKilled}
	pauses := wait.Doubling(firstMend, time.Second)
	if poke != nil {
		pauses.MaxInterval = longestMend
	}
	for {
		if s.attached {
			exit, err := s.Wait(stdout, stderr)
			if err == nil {
				return exit, nil
			}
			pauses.Reset()
		}
		select {
		case <-b.ctx.Done():
			return lost, b.ctx.Err()
		case <-poke:
			pauses.Reset()
		case <-time.After(pauses.NextBackOff()):
		}
		again, err := s.Reattach(b.ctx)
		switch s.attached = err == nil; {
		case s.attached:
			if s.Process = again; again.Lost > 0 {
				fmt.Fprintf(stderr, "\n[aenv: %d bytes of output were lost while the container was out of reach]\n", again.Lost)
			}
		case errors.Is(err, guest.ErrNotFound):
			return lost, errors.New("the sandbox no longer has the command")
		case errors.Is(err, guest.ErrGone):
			if err := b.ending(); err != nil {
				return lost, err
			}
		}
	}
}

// ending says how the sandbox has ended, if it has, and not by the container's removal.
func (b *box) ending() error {
	id := b.now().Sandbox.SandboxID
	ending, err := b.Node.Ending(b.ctx, id)
	switch {
	case b.removing.Load() > 0:
		return nil
	case isAbsent(err):
		return fmt.Errorf("the sandbox %s no longer exists", id)
	case err != nil:
		return nil //nolint:nilerr // It lives, or the node does not say.
	case ending.Infrastructure:
		return fmt.Errorf("the sandbox %s has ended through the service's fault (%s): %s", id, ending.Reason, ending.Message)
	}
	return fmt.Errorf("the sandbox %s has ended (%s): %s", id, ending.Reason, ending.Message)
}

// supervise logs the container's command until it ends.
func (b *box) supervise(p *guest.Process, attached bool) {
	ctx, ended := context.WithCancel(b.ctx)
	b.work.Go(func() {
		defer ended()
		s := &stream{p, attached}
		exit, err := b.follow(s, logWriter{b, s, stdout}, logWriter{b, s, stderr}, b.poke)
		if b.ctx.Err() == nil {
			b.finish(exit, err)
		}
	})
	if b.Idle > 0 {
		b.work.Go(func() { b.holdAwake(ctx) })
	}
}

// holdAwake keeps the command's timers going until the container has served a client, and while one waits for its end.
func (b *box) holdAwake(ctx context.Context) {
	for wait.For(ctx, b.Idle/2) {
		b.mu.Lock()
		needed := b.state.Status == container.StateRunning && (!b.state.Served || b.waiters > 0)
		b.mu.Unlock()
		if needed {
			if _, err := b.daemon.Stat(ctx, "root", "/"); err == nil {
				b.wake()
			}
		}
	}
}

func (b *box) keepAwake() (done func()) {
	count := func(delta int) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.waiters += delta
	}
	count(1)
	return func() { count(-1) }
}

// wake has the container's command followed again, if a pause has ended that.
func (b *box) wake() {
	select {
	case b.poke <- struct{}{}:
	default:
	}
}

// serve notes that a client has reached the sandbox, which may pause from now on when it is idle.
func (b *box) serve() {
	if b.wake(); !b.now().Served {
		b.complain("save a container", b.change(func(s *state) { s.Served = true }))
	}
}
