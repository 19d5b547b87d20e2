package main

import (
	"errors"

	"github.com/spf13/cobra"

	"aenv/repo"
	"aenv/repo/location"
)

func (a *app) initCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "init REPO",
		Short:   "Create a repository in a new or empty directory",
		Example: "  aenv-repo init /srv/repo",
		Args:    arguments,
		RunE: func(cmd *cobra.Command, args []string) error {
			r, err := location.Init(cmd.Context(), args[0])
			if errors.Is(err, repo.ErrInvalid) {
				err = advised{err, "give a new or empty directory"}
			}
			if err != nil {
				return explain(err)
			}
			result := map[string]any{"repository": r.String(), "id": r.ID(), "format": repo.Format}
			return explain(a.result(result, "Created repository %s", r))
		},
	}
}
