package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv-repo/internal/ancestry"
	"aenv/repo"
)

func (a *app) logCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:   "log [NAME]",
		Short: "Show which snapshot came from which, as a tree",
		Long: `Show the ancestry of all names, or the ancestors and descendants of NAME, which may be a
manifest digest. An only child follows its parent after an arrow, without further indentation.`,
		Example: "  aenv-repo log\n  aenv-repo log my-snapshot --json",
	}, a.runLog)
}

func (a *app) runLog(ctx context.Context, r *repo.Repo, args []string) error {
	var focus repo.Ref
	if len(args) > 0 {
		var err error
		if focus, _, err = resolve(ctx, r, args[0]); err != nil {
			return err
		}
	}
	tree, err := ancestry.Load(ctx, r, focus.Manifest)
	if err != nil {
		return err
	}
	if a.json {
		return cmp.Or(printJSON(tree.Flatten()), tree.Unreadable)
	}
	out := bufio.NewWriter(os.Stdout)
	if len(tree.Roots) > 0 {
		fmt.Fprintf(out, logColumns, "MANIFEST", "KIND", "UPDATED", "NAMES")
	}
	for _, root := range tree.Roots {
		drawNode(out, root, "", "")
	}
	return cmp.Or(out.Flush(), tree.Unreadable)
}

const logColumns = "%-12s  %-8s  %-20s  %s\n"

// drawNode writes a node after lead, and its descendants after indent.
func drawNode(out *bufio.Writer, n *ancestry.Node, lead, indent string) {
	updated, names := "-", "(no name)"
	if !n.Time.IsZero() {
		updated = n.Time.Format(time.RFC3339)
	}
	if len(n.Names) > 0 {
		names = strings.Join(n.Names, ", ")
	} else if n.Kind == ancestry.Gone {
		names = "(gone)"
	}
	fmt.Fprintf(out, logColumns, n.Manifest.Short(), n.Kind, updated, lead+names)
	for i, child := range n.Children {
		switch {
		case len(n.Children) == 1:
			drawNode(out, child, indent+"↳ ", indent)
		case i < len(n.Children)-1:
			drawNode(out, child, indent+"├─ ", indent+"│  ")
		default:
			drawNode(out, child, indent+"└─ ", indent+"   ")
		}
	}
}
