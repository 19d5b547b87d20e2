package main

import (
	"context"

	"github.com/spf13/cobra"

	"aenv/repo"
)

const copyHelp = `
Only data that the other side lacks is moved, and it is verified on the way.
After an interruption, the same command goes on from where it stopped.`

func (a *app) pushCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:     "push NAME REMOTE",
		Short:   "Copy a name and its data to another repository",
		Long:    "Copy NAME from this repository to the repository REMOTE." + copyHelp,
		Example: "  aenv-repo init /mnt/shared/repo\n  aenv-repo push base /mnt/shared/repo",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		remote, err := open(ctx, args[1])
		if err != nil {
			return err
		}
		return a.runCopy(ctx, "Push", remote, r, args[0])
	})
}

func (a *app) pullCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:     "pull NAME REMOTE",
		Short:   "Copy a name and its data from another repository",
		Long:    "Copy NAME from the repository REMOTE to this one." + copyHelp,
		Example: "  aenv-repo pull base /mnt/shared/repo",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		remote, err := open(ctx, args[1])
		if err != nil {
			return err
		}
		return a.runCopy(ctx, "Pull", r, remote, args[0])
	})
}

func (a *app) runCopy(ctx context.Context, verb string, dst, src *repo.Repo, name string) error {
	if err := onlyNames(src, name); err != nil {
		return err
	}
	p := startProgress(verb + "ing")
	result, err := repo.Copy(ctx, dst, src, name, func(state repo.CopyProgress) {
		p.total.Store(state.TotalBytes)
		p.set(state.DoneBytes)
	})
	p.finish()
	if err != nil {
		return err
	}
	return a.result(struct {
		repo.Ref
		MovedBytes int64 `json:"movedBytes"`
	}{result.Ref, result.MovedBytes}, "%sed %s (%s) to %s\nMoved %s", verb, name, result.Ref.Manifest, dst, size(result.MovedBytes))
}
