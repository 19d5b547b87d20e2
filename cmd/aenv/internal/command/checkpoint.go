package command

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
)

func (a *app) checkpointCommand() *cobra.Command {
	return parent(&cobra.Command{Use: "checkpoint", Aliases: []string{"checkpoints"}, Short: "Create, list and delete the states that a sandbox can go back to"},
		a.checkpointCreateCommand(), a.checkpointLsCommand(), a.checkpointRmCommand())
}

func (a *app) checkpointCreateCommand() *cobra.Command {
	var request api.NewCheckpoint
	cmd := a.withNode(&cobra.Command{
		Use:               "create SANDBOX",
		Short:             "Note a sandbox's memory and files, for as long as it lives",
		Example:           "  before=$(aenv checkpoint create $id)\n  aenv rollback $id $before",
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		info, err := a.find(ctx, args[0])
		if err != nil {
			return err
		}
		c, err := a.api.Checkpoint(ctx, info.SandboxID, request)
		if err != nil {
			return err
		}
		return a.print(outcome{strconv.Itoa(c.CheckpointID), fmt.Sprintf("Created checkpoint %d of %s", c.CheckpointID, info.SandboxID), c})
	})
	cmd.Flags().StringVarP(&request.Name, "name", "n", "", "a `name` to find it by")
	cmd.Flags().BoolVar(&request.Flush, "flush", false, "have the guest write its files out first, for 'aenv snapshot diff' and its kin")
	return cmd
}

func (a *app) checkpointLsCommand() *cobra.Command {
	return a.withNode(&cobra.Command{
		Use: "ls SANDBOX", Aliases: []string{"list"}, Short: "List a sandbox's checkpoints", ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		info, err := a.find(ctx, args[0])
		if err != nil {
			return err
		}
		all, err := a.api.Checkpoints(ctx, info.SandboxID)
		if err != nil {
			return err
		}
		return list(a, all, []string{"CHECKPOINT", "NAME", "CREATED", "DURABILITY", "SNAPSHOT"}, func(c api.Checkpoint) []string {
			return []string{strconv.Itoa(c.CheckpointID), c.Name, ui.When(c.CreatedAt), c.Durability, c.SnapshotID}
		})
	})
}

func (a *app) checkpointRmCommand() *cobra.Command {
	return a.withNode(&cobra.Command{
		Use: "rm SANDBOX CHECKPOINT...", Aliases: []string{"delete"}, Short: "Delete checkpoints", ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		info, err := a.find(ctx, args[0])
		if err != nil {
			return err
		}
		return each(a, args[1:], func(text string) (outcome, error) {
			id, err := a.findCheckpoint(ctx, info.SandboxID, text)
			if err == nil {
				err = a.api.DeleteCheckpoint(ctx, info.SandboxID, int(id))
			}
			return outcome{fmt.Sprint(id), fmt.Sprint("Deleted checkpoint ", id), map[string]int64{"checkpointID": id}}, err
		})
	})
}

// findCheckpoint takes a number, or else finds the latest checkpoint of a name.
func (a *app) findCheckpoint(ctx context.Context, sandboxID, text string) (id int64, err error) {
	if number, notOne := strconv.ParseInt(strings.TrimPrefix(text, "#"), 10, 32); notOne == nil {
		return number, nil
	}
	all, err := a.api.Checkpoints(ctx, sandboxID)
	for _, c := range all {
		if c.Name == text {
			id = int64(c.CheckpointID)
		}
	}
	if err == nil && id == 0 {
		err = fmt.Errorf("sandbox %s has no checkpoint named %q; 'aenv checkpoint ls' lists them", sandboxID, text)
	}
	return id, err
}

func (a *app) rollbackCommand() *cobra.Command {
	timeout := defaultTimeout
	cmd := a.withNode(&cobra.Command{
		Use:               "rollback SANDBOX CHECKPOINT",
		Short:             "Take a sandbox back to a checkpoint, given by its number or name",
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		info, err := a.find(ctx, args[0])
		if err != nil {
			return err
		}
		id, err := a.findCheckpoint(ctx, info.SandboxID, args[1])
		if err != nil {
			return err
		}
		sandbox, err := ui.While("Rolling back "+info.SandboxID, func() (api.Sandbox, error) {
			return a.api.Rollback(ctx, info.SandboxID, api.Rollback{CheckpointID: &id, Timeout: given(timeout)})
		})
		if err != nil {
			return err
		}
		return a.print(outcome{sandbox.SandboxID, fmt.Sprintf("Rolled %s back to checkpoint %d", sandbox.SandboxID, id), sandbox})
	})
	cmd.Flags().Var(&timeout, "timeout", "how long it runs, if it was paused")
	return cmd
}
