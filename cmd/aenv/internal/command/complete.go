package command

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/client"
)

// completionTime bounds how long a Tab may hang the shell.
const completionTime = 3 * time.Second

// lister lists names, each with an optional tab and description.
type lister func(ctx context.Context) []string

// live completes from the node, which may fail in silence.
func (a *app) live(listers ...lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) (found []string, _ cobra.ShellCompDirective) {
		if a.findNode() != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTime)
		defer cancel()
		for _, names := range listers {
			for _, entry := range names(ctx) {
				name, about, _ := strings.Cut(entry, "\t")
				if strings.HasPrefix(name, prefix) && !slices.Contains(args, name) {
					found = append(found, cobra.CompletionWithDesc(ui.Printable(name), ui.Printable(about)))
				}
			}
		}
		return found, cobra.ShellCompDirectiveNoFileComp
	}
}

func (a *app) sandboxIDs(state string) lister {
	return func(ctx context.Context) (ids []string) {
		all, _ := collect(a.api.List(ctx, client.Filter{State: state}), 0)
		for _, s := range all {
			ids = append(ids, s.SandboxID+"\t"+s.TemplateID+", "+s.State)
		}
		return ids
	}
}

func (a *app) templateNames(ctx context.Context) (names []string) {
	all, _ := a.api.Templates(ctx)
	for _, t := range all {
		names = append(names, t.TemplateID+"\ttemplate")
	}
	return names
}

func (a *app) snapshotIDs(ctx context.Context) (ids []string) {
	all, _ := collect(a.api.Snapshots(ctx, "", ""), 0)
	for _, s := range all {
		ids = append(ids, s.SnapshotID+"\tsnapshot")
	}
	return ids
}

// inTurn completes each argument in its own way, and nothing after the last.
func inTurn(ways ...cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(ways) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return ways[len(args)](cmd, args, prefix)
	}
}

var localFiles = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)

func choices(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

func completeFlag(cmd *cobra.Command, name string, way cobra.CompletionFunc) {
	if err := cmd.RegisterFlagCompletionFunc(name, way); err != nil {
		panic(err)
	}
}
