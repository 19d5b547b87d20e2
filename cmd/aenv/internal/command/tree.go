package command

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
)

func (a *app) treeCommand() *cobra.Command {
	return a.withNode(&cobra.Command{
		Use:               "tree [SANDBOX]",
		Short:             "Draw which sandbox came from which, with their checkpoints",
		Long:              "Draw the lineage of all sandboxes, or the family of one. A checkpoint's only child, if that is one too, stands below it.",
		ValidArgsFunction: inTurn(a.live(a.sandboxIDs(""))),
	}, func(ctx context.Context, args []string) error {
		nodes, err := a.api.Lineage(ctx, append(args, "")[0])
		if isStatus(err, http.StatusNotFound) {
			var info api.SandboxInfo
			if info, err = a.find(ctx, args[0]); err == nil {
				nodes, err = a.api.Lineage(ctx, info.SandboxID)
			}
		}
		if err != nil {
			return err
		} else if a.format.or(asJSON) != asTable {
			return list(a, nodes, nil, func(n api.LineageNode) []string { return []string{n.ID} })
		}
		_, err = fmt.Print(drawLineage(nodes))
		return err
	})
}

func drawLineage(nodes []api.LineageNode) string {
	children := map[string][]string{}
	for _, n := range nodes {
		children[n.Parent] = append(children[n.Parent], n.ID)
	}
	var out strings.Builder
	indents := map[string]string{}
	for _, n := range nodes {
		siblings, lead, below := children[n.Parent], "├─ ", "│  "
		if n.Parent == "" || len(siblings) == 1 && n.Kind == api.CheckpointNode && strings.Contains(n.Parent, "/") {
			lead, below = "", ""
		} else if siblings[len(siblings)-1] == n.ID {
			lead, below = "└─ ", "   "
		}
		indents[n.ID] = indents[n.Parent] + below
		label := n.Name + "  " + n.State
		if _, number, _ := strings.Cut(n.ID, "/"); n.Kind == api.CheckpointNode {
			label = "#" + number + " " + n.Name
		} else if n.Kind == api.SnapshotNode {
			label = "snapshot " + n.Name
		}
		if label = strings.TrimSpace(label); n.Head {
			label += "  (head)"
		}
		fmt.Fprintln(&out, indents[n.Parent]+lead+ui.Printable(label))
	}
	return out.String()
}
