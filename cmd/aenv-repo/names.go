package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"aenv/repo"
)

func (a *app) tagCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:     "tag NAME NEW",
		Short:   "Point another name at a snapshot",
		Long:    "Point NEW at the snapshot of NAME, which may be a manifest digest. An existing NEW moves.\nNEW does not inherit an expiry.",
		Example: "  aenv-repo tag base base:v1",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		ref, _, err := resolve(ctx, r, args[0])
		if err != nil {
			return err
		}
		if ref, err = r.SetName(ctx, repo.Ref{Name: args[1], Manifest: ref.Manifest, Labels: ref.Labels}); err != nil {
			return err
		}
		return a.result(ref, "Tagged %s (%s)", ref.Name, ref.Manifest)
	})
}

func (a *app) rmCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:     "rm NAME...",
		Short:   "Remove names",
		Long:    "Remove names, going on past any that cannot be removed. Their data stays in the repository.",
		Example: "  aenv-repo rm base:v1 tasks/1234",
	}, a.runRm)
}

func (a *app) runRm(ctx context.Context, r *repo.Repo, names []string) error {
	removed := []string{}
	var errs []error
	for _, name := range names {
		if err := r.DeleteName(ctx, name); err != nil {
			errs = append(errs, err)
		} else if removed = append(removed, name); !a.json {
			fmt.Println("Removed", name)
		}
	}
	if a.json {
		errs = append(errs, printJSON(removed))
	}
	return errors.Join(errs...)
}
