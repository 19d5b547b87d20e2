package main

import (
	"bufio"
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"aenv/repo"
)

func (a *app) duCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:   "du [NAME...]",
		Short: "Show the space that names take, and what deleting them would free",
		Long: `Show the space of the given names, or of all. It reads the indexes of all names, and no data.

  SIZE    the length of the volumes
  DATA    the part of that which is neither a hole nor zeros
  STORED  the chunks, indexes and manifest that the name needs, as stored
  FREES   the part of that which no other name needs

The total counts shared bytes once, and says what deleting all those names together frees.`,
		Example: "  aenv-repo du\n  aenv-repo du tasks/1234 tasks/1235 --json",
	}, a.runDu)
}

func (a *app) runDu(ctx context.Context, r *repo.Repo, names []string) error {
	if err := onlyNames(r, names...); err != nil {
		return err
	}
	usage, err := r.Usage(ctx, names)
	if err != nil {
		return err
	} else if a.json {
		return printJSON(usage)
	}
	out := bufio.NewWriter(os.Stdout)
	const columns = "%9s  %9s  %9s  %9s  %s\n"
	row := func(s repo.Space, name string) {
		fmt.Fprintf(out, columns, size(s.Size), size(s.DataBytes), size(s.StoredBytes), size(s.FreedBytes), name)
	}
	if len(usage.Names) > 0 {
		fmt.Fprintf(out, columns, "SIZE", "DATA", "STORED", "FREES", "NAME")
	}
	for _, n := range usage.Names {
		row(n.Space, n.Name)
	}
	if len(usage.Names) > 1 {
		row(usage.Total, fmt.Sprintf("(all %d together)", len(usage.Names)))
	}
	fmt.Fprintf(out, "The store holds %s, of which no name needs %s\n", size(usage.StoreBytes), size(usage.UnneededBytes))
	return out.Flush()
}
