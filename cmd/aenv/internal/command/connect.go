package command

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/session"
	"aenv/cmd/aenv/internal/ui"
	"aenv/runtime/guest"
)

// partingTime bounds the calls that follow a session, which may have ended because the node hangs.
const partingTime = 10 * time.Second

// shellFlags are those of the commands that open a shell.
type shellFlags struct {
	user    string
	timeout seconds
	remove  bool
}

func (s *shellFlags) addTo(cmd *cobra.Command) {
	s.timeout = defaultTimeout
	cmd.Flags().Var(&s.timeout, "timeout", "how long the sandbox runs without a shell")
	cmd.Flags().StringVarP(&s.user, "user", "u", "", "the shell's `user` (default: the template's)")
}

func (a *app) connectCommand() *cobra.Command {
	var flags shellFlags
	cmd := a.withNode(&cobra.Command{
		Use:     "connect SANDBOX",
		Aliases: []string{"cn"},
		Short:   "Open a shell in a sandbox",
		Long: "Open a shell in a sandbox, which is resumed if it is paused and does not expire meanwhile.\n" +
			"Typing ~. at the start of a line hangs up, as in ssh.",
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		l, err := a.open(ctx, args[0], flags.timeout)
		if err != nil {
			return err
		}
		return a.shell(ctx, l, flags)
	})
	flags.addTo(cmd)
	return cmd
}

// shell runs a login shell, and then says what has become of the sandbox.
func (a *app) shell(ctx context.Context, l *link, flags shellFlags) error {
	s := session.Session{Command: guest.Command{User: flags.user, Stdin: true}, Terminal: ui.IsTerminal(os.Stdin) && ui.IsTerminal(os.Stdout)}
	if !s.Terminal {
		s.Command.Args = []string{"/bin/bash", "-l"}
	}
	ended := a.attach(ctx, l, s)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), partingTime)
	defer cancel()
	if flags.remove {
		if err := a.api.Delete(ctx, l.id); err != nil && !isStatus(err, http.StatusNotFound) {
			return fmt.Errorf("deleting %s: %w", l.id, err)
		}
	}
	a.renew(ctx, l.id, flags.timeout)
	if fate, _ := a.fate(ctx, l.id); fate != "" && !errors.As(ended, &gone{}) {
		say("%s%s.", strings.ToUpper(fate[:1]), fate[1:])
	}
	return ended
}

// gone is the error of a session whose sandbox has been paused or deleted.
type gone struct{ fate string }

func (g gone) Error() string { return g.fate }

// attach runs a session and releases l. An exit code other than zero is a failure.
func (a *app) attach(ctx context.Context, l *link, s session.Session) error {
	defer l.release()
	s.Daemon, s.Interrupts = l.Daemon, a.interrupts
	s.Started = func() { a.attached.Store(true) }
	s.Gone = func(ctx context.Context) error {
		if fate, isRunning := a.fate(ctx, l.id); fate != "" && !isRunning {
			return gone{fate}
		}
		return nil
	}
	code, err := s.Run(ctx)
	a.attached.Store(false)
	switch {
	case errors.Is(err, guest.ErrNoProgram):
		return failure{exitNoProgram, err}
	case err != nil:
		return err
	case code != 0:
		return failure{code: code}
	}
	return nil
}
