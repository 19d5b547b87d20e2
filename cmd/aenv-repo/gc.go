package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"aenv/repo"
)

func (a *app) gcCommand() *cobra.Command {
	var options repo.GCOptions
	cmd := a.withRepo(&cobra.Command{
		Use:   "gc",
		Short: "Delete what no name and no running node needs",
		Long: `Delete what no name and no running node needs, and rewrite mostly dead packs,
which the next run then deletes. It is safe beside imports, pushes and nodes.`,
		Example: "  aenv-repo gc --dry-run\n  aenv-repo gc --grace 24h",
	}, func(ctx context.Context, r *repo.Repo, _ []string) error {
		report, err := r.GC(ctx, options)
		if err != nil {
			return err
		}
		deleted, rewrote := "Deleted", "Rewrote"
		if options.DryRun {
			deleted, rewrote = "Would delete", "Would rewrite"
		}
		var more string
		if n := report.Rewritten; n.Objects > 0 {
			more = fmt.Sprintf("\n%s %s; the run after that frees another %s", rewrote, count(n.Objects, "mostly dead pack"), size(n.Bytes))
		}
		return a.result(report, "%s %s: %s, %s, %s and %s%s", deleted, size(report.Freed()), count(report.Packs.Objects, "pack"),
			count(report.Layers.Objects, "layer"), count(report.Manifests.Objects, "manifest"), count(report.NameRecords.Objects, "old name record"), more)
	})
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "say what would go, and change nothing")
	cmd.Flags().DurationVar(&options.Grace, "grace", repo.DefaultGrace, "keep what was written, or had a name, within this time")
	return cmd
}

func (a *app) expireCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:     "expire NAME WHEN",
		Short:   "Have a name go by itself",
		Long:    `Have a name go by itself. WHEN is a duration from now, a time in RFC 3339 form, or "never".`,
		Example: "  aenv-repo expire scratch 72h\n  aenv-repo expire run-7 2030-01-01T00:00:00Z\n  aenv-repo expire run-7 never",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		when, err := parseExpiry(args[1])
		if err != nil {
			return err
		}
		ref, err := r.Expire(ctx, args[0], when)
		if err != nil {
			return err
		}
		if when.IsZero() {
			return a.result(ref, "%s never expires", ref.Name)
		}
		return a.result(ref, "%s expires at %s", ref.Name, when.Format(time.RFC3339))
	})
}

// parseExpiry returns the zero time for "never".
func parseExpiry(text string) (time.Time, error) {
	if text == "never" {
		return time.Time{}, nil
	}
	when, err := time.Parse(time.RFC3339, text)
	if life, notDuration := time.ParseDuration(text); notDuration == nil {
		when, err = time.Now().Add(life), nil
	}
	if err != nil {
		return when, fmt.Errorf(`%q is not a duration such as 72h, a time such as 2030-01-01T00:00:00Z, or "never"`, text)
	}
	if !when.After(time.Now()) {
		return when, fmt.Errorf("%s is not in the future; rm removes a name at once", text)
	}
	return when.UTC(), nil
}
