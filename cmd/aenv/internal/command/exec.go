package command

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/session"
	"aenv/cmd/aenv/internal/ui"
)

func (a *app) execCommand() *cobra.Command {
	var s session.Session
	var interactive, noStdin bool
	var timeout seconds
	env := pairs{inherit: true}
	cmd := a.withNode(&cobra.Command{
		Use:   "exec SANDBOX COMMAND [ARG...]",
		Short: "Run a command in a sandbox",
		Long: "Run a command in a sandbox, without a shell, and exit with its code.\n" +
			"The code is 127 if there is no such program, and 125 if aenv itself fails.",
		Example: `  aenv exec $id ls -l /
  aenv exec $id sh -c 'make 2>&1 | tail'
  aenv exec -u root $id psql <dump.sql
  aenv exec -t $id top`,
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		l, err := a.open(ctx, args[0], workLease)
		if err != nil {
			return err
		}
		s.Command.Args, s.Command.Env, s.Command.Timeout = args[1:], env.values, timeout.duration()
		s.Command.Stdin = !noStdin && (interactive || s.Terminal || !ui.IsTerminal(os.Stdin))
		return a.attach(ctx, l, s)
	})
	f := cmd.Flags()
	f.BoolVarP(&s.Terminal, "tty", "t", false, "run it on a terminal")
	f.BoolVarP(&interactive, "interactive", "i", false, "pass on stdin even if that is a terminal")
	f.BoolVarP(&noStdin, "no-stdin", "n", false, "leave stdin unread, as a loop over its lines needs")
	f.StringVarP(&s.Command.User, "user", "u", "", "run it as this `user` (default: the template's)")
	f.StringVarP(&s.Command.Dir, "workdir", "w", "", "run it in this `directory` (default: the template's)")
	f.VarP(&env, "env", "e", "a variable, where a bare KEY passes on yours; may be repeated")
	f.Var(&timeout, "timeout", "kill it and its descendants after so long (default: never)")
	f.SetInterspersed(false)
	acceptSynonyms(cmd)

	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if strings.HasPrefix(args[1], "-") { // our flags, or --, may also follow the sandbox
			if err := f.Parse(args[1:]); err != nil {
				return err
			}
			if args = append(args[:1:1], f.Args()...); len(args) < 2 {
				return arguments(cmd, args)
			}
		}
		err := run(cmd, args)
		if own, ok := errors.AsType[failure](err); ok && own.cause != nil && own.code == exitFailure {
			return failure{exitExec, own.cause}
		}
		return err
	}
	return cmd
}
