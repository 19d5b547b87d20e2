package command

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
)

// changed is the JSON of a sandbox that a command has changed.
type changed struct {
	SandboxID string `json:"sandboxID"`
	State     string `json:"state"`
}

// change applies a call to each of the sandboxes named.
func (a *app) change(ctx context.Context, prefixes []string, doing, done, state string, call func(api.SandboxInfo) error) error {
	return each(a, prefixes, func(prefix string) (outcome, error) {
		info, err := a.find(ctx, prefix)
		if err != nil {
			return outcome{}, err
		}
		defer ui.Start(doing+" "+info.SandboxID, 0).Finish()
		return outcome{info.SandboxID, done + " " + info.SandboxID, changed{info.SandboxID, state}}, call(info)
	})
}

func (a *app) pauseCommand() *cobra.Command {
	var diskOnly bool
	cmd := a.namedOrMatching(&cobra.Command{
		Use:               "pause [SANDBOX...]",
		Short:             "Pause sandboxes, with their memory and files",
		ValidArgsFunction: a.live(a.sandboxIDs(running)),
	}, sweep{"sandbox", "Paused", func(ctx context.Context, filter map[string]string) (api.Bulk, error) {
		return a.api.PauseAll(ctx, filter, api.Pause{Memory: falseIf(diskOnly)})
	}}, func(ctx context.Context, args []string) error {
		return a.change(ctx, args, "Pausing", "Paused", paused, func(s api.SandboxInfo) error {
			if s.State == paused && !diskOnly {
				return nil
			}
			return a.api.PauseWith(ctx, s.SandboxID, api.Pause{Memory: falseIf(diskOnly)})
		})
	})
	cmd.Flags().BoolVar(&diskOnly, "disk-only", false, "keep only the files; resuming boots the sandbox anew")
	return cmd
}

func (a *app) resumeCommand() *cobra.Command {
	timeout := defaultTimeout
	var diskOnly bool
	cmd := a.withNode(&cobra.Command{
		Use:               "resume SANDBOX...",
		Short:             "Resume paused sandboxes",
		ValidArgsFunction: a.live(a.sandboxIDs(paused)),
	}, func(ctx context.Context, args []string) error {
		return a.change(ctx, args, "Resuming", "Resumed", running, func(s api.SandboxInfo) error {
			_, err := a.api.Connect(ctx, s.SandboxID, api.Connect{Timeout: given(timeout), Memory: falseIf(diskOnly)})
			return err
		})
	})
	cmd.Flags().Var(&timeout, "timeout", "how long it runs, at least")
	cmd.Flags().BoolVar(&diskOnly, "disk-only", false, "drop the saved memory, and boot from the files")
	return cmd
}

func (a *app) rmCommand() *cobra.Command {
	return a.namedOrMatching(&cobra.Command{
		Use:               "rm [SANDBOX...]",
		Aliases:           []string{"delete", "kill"},
		Short:             "Delete sandboxes, running or paused",
		Example:           "  aenv rm -m job=42\n  aenv rm $(aenv ls --state paused -o id)",
		ValidArgsFunction: a.live(a.sandboxIDs("")),
	}, sweep{"sandbox", "Deleted", func(ctx context.Context, filter map[string]string) (api.Bulk, error) {
		return a.api.DeleteAll(ctx, filter)
	}}, func(ctx context.Context, args []string) error {
		return a.change(ctx, args, "Deleting", "Deleted", "deleted", func(s api.SandboxInfo) error { return a.api.Delete(ctx, s.SandboxID) })
	})
}

func (a *app) timeoutCommand() *cobra.Command {
	return a.withNode(&cobra.Command{
		Use:               "timeout SANDBOX DURATION",
		Short:             "Set how much longer a sandbox runs",
		Example:           "  aenv timeout $id 600\n  aenv timeout $id 2h",
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(running))),
	}, func(ctx context.Context, args []string) error {
		var timeout seconds
		if err := timeout.Set(args[1]); err != nil {
			return misusef("invalid DURATION %q: %w", args[1], err)
		}
		info, err := a.find(ctx, args[0])
		if err != nil {
			return err
		}
		if err := a.api.SetTimeout(ctx, info.SandboxID, int64(timeout)); err != nil {
			return err
		}
		text := fmt.Sprintf("%s runs for %s, then %s", info.SandboxID, ui.Span(timeout.duration()), expiry(info))
		return a.print(outcome{info.SandboxID, text, map[string]any{"sandboxID": info.SandboxID, "timeout": timeout}})
	})
}
