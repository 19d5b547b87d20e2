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
		Short:   "Create a repository in a new or empty directory, or in a bucket",
		Example: "  aenv-repo init /srv/repo\n  aenv-repo init 's3://bucket/prefix?region=us-east-1'",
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
			how, err := r.Probe(cmd.Context())
			if err != nil {
				return explain(err)
			} else if how != "" {
				result["conditionalWrites"] = how
				how = " (conditional writes: " + how + ")"
			}
			return explain(a.result(result, "Created repository %s%s", r, how))
		},
	}
}
