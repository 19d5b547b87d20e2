package command

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
)

func (a *app) forkCommand() *cobra.Command {
	children, timeout, checkpoint := count(1), defaultTimeout, ""
	cmd := a.withNode(&cobra.Command{
		Use:               "fork SANDBOX",
		Short:             "Start copies of a sandbox or a snapshot, with its processes and files",
		Example:           "  for child in $(aenv fork $id -n 4); do aenv exec $child ./attempt; done\n  aenv fork $id --checkpoint 3",
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""), a.snapshotIDs)),
	}, func(ctx context.Context, args []string) error {
		results, err := ui.While("Forking "+args[0], func() ([]api.ForkResult, error) {
			return a.fork(ctx, args[0], checkpoint, api.Fork{Count: given(children), Timeout: given(timeout)})
		})
		if err != nil {
			return err
		}
		return each(a, results, func(r api.ForkResult) (outcome, error) {
			if r.Sandbox == nil {
				return outcome{}, fmt.Errorf("a copy did not start: %v", r.Error) //nolint:errorlint // a nil one would not wrap
			}
			return outcome{r.Sandbox.SandboxID, r.Sandbox.SandboxID, r.Sandbox}, nil
		})
	})
	cmd.Flags().VarP(&children, "count", "n", "the number of copies")
	cmd.Flags().Var(&timeout, "timeout", "how long they run")
	cmd.Flags().StringVar(&checkpoint, "checkpoint", "", "copy the sandbox as it was at this `checkpoint`")
	return cmd
}

// fork takes a source that is no sandbox for a snapshot.
func (a *app) fork(ctx context.Context, source, checkpoint string, request api.Fork) ([]api.ForkResult, error) {
	info, err := a.find(ctx, source)
	if errors.Is(err, errNoSandbox) && checkpoint == "" {
		results, failed := a.api.ForkSnapshot(ctx, source, api.SnapshotFork{NewSandbox: api.NewSandbox{Timeout: request.Timeout}, Count: request.Count})
		if !isStatus(failed, http.StatusNotFound) {
			return results, failed
		}
	}
	if err == nil && checkpoint != "" {
		request.CheckpointID = new(int64)
		*request.CheckpointID, err = a.findCheckpoint(ctx, info.SandboxID, checkpoint)
	}
	if err != nil {
		return nil, err
	}
	return a.api.Fork(ctx, info.SandboxID, request)
}
