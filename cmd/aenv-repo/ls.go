package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"aenv/repo"
)

func (a *app) lsCommand() *cobra.Command {
	var limit uint
	var after string
	cmd := a.withRepo(&cobra.Command{
		Use:     "ls [PREFIX]",
		Aliases: []string{"list"},
		Short:   "List names",
		Long:    "List the names that start with PREFIX, in a fixed order that is close to alphabetical.",
		Example: "  aenv-repo ls\n  aenv-repo ls tasks/ --limit 100 --after tasks/1234 --json",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		return a.runLs(ctx, r, append(args, "")[0], after, limit)
	})
	cmd.Flags().UintVar(&limit, "limit", 0, "list at most `N` names (default all)")
	cmd.Flags().StringVar(&after, "after", "", "start after this `name`, the last of the previous page")
	return cmd
}

// runLs lists past a name that it cannot read, and fails at the end.
func (a *app) runLs(ctx context.Context, r *repo.Repo, prefix, after string, limit uint) error {
	out := listing{Writer: bufio.NewWriter(os.Stdout), json: a.json}
	defer out.Flush()
	var unreadable error
	for ref, err := range r.Names(ctx, prefix, after) {
		if err != nil && ref.Name == "" {
			return err
		} else if err != nil {
			unreadable = cmp.Or(unreadable, fmt.Errorf("cannot list %s: %w", ref.Name, err))
			continue
		}
		if err := out.add(ref); err != nil {
			return err
		}
		if out.rows == limit {
			break
		}
	}
	return cmp.Or(out.end(), unreadable)
}

// listing prints rows as they come, so the only column of varying width is the last.
type listing struct {
	*bufio.Writer
	json bool
	rows uint
}

func (l *listing) add(ref repo.Ref) error {
	l.rows++
	if l.json {
		row, err := json.Marshal(ref)
		if err != nil {
			return err
		}
		separator := ","
		if l.rows == 1 {
			separator = "["
		}
		_, err = fmt.Fprintf(l, "%s\n  %s", separator, row)
		return err
	}
	const columns = "%-12s  %-20s  %s\n"
	if l.rows == 1 {
		fmt.Fprintf(l, columns, "MANIFEST", "UPDATED", "NAME")
	}
	fmt.Fprintf(l, columns, ref.Manifest.Short(), ref.Time.Format(time.RFC3339), ref.Name)
	return l.Flush()
}

func (l *listing) end() error {
	if l.json && l.rows == 0 {
		fmt.Fprintln(l, "[]")
	} else if l.json {
		fmt.Fprintln(l, "\n]")
	}
	return l.Flush()
}
