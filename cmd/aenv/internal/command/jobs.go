package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
	"aenv/server/client"
)

func filterFlag(cmd *cobra.Command, usage string) *pairs {
	filter := new(pairs)
	cmd.Flags().VarP(filter, "metadata", "m", usage+"; may be repeated")
	return filter
}

// sweep is what a command does to all that matches.
type sweep struct {
	noun, done string
	call       func(context.Context, map[string]string) (api.Bulk, error)
}

// namedOrMatching completes a command that takes either names or a filter.
func (a *app) namedOrMatching(cmd *cobra.Command, all sweep, named action) *cobra.Command {
	filter := filterFlag(cmd, "all that have this metadata, in place of names")
	return a.withNode(cmd, func(ctx context.Context, args []string) error {
		switch {
		case len(args) > 0 && filter.values != nil:
			return misusef("give either names or --metadata, not both")
		case len(args) > 0:
			return named(ctx, args)
		case filter.values == nil:
			return misusef("missing %s or --metadata in '%s'", strings.ToUpper(all.noun), cmd.Use)
		}
		return a.sweep(ctx, all, filter.values)
	})
}

func (a *app) sweep(ctx context.Context, all sweep, filter map[string]string) error {
	out, err := ui.While("Working", func() (api.Bulk, error) { return all.call(ctx, filter) })
	if err != nil {
		return err
	}
	if a.format.or(asID) == asID {
		for _, id := range out.Done {
			err = errors.Join(err, a.print(outcome{id: id}))
		}
	} else {
		err = a.print(outcome{text: all.done + " " + ui.Count(len(out.Done), all.noun), value: out})
	}
	for _, f := range out.Failed {
		a.complain(fmt.Errorf("%s: %s", f.ID, f.Message))
		err = failure{code: exitFailure}
	}
	return err
}

func (a *app) endingsCommand() *cobra.Command {
	var (
		filter       client.EndingFilter
		metadata     *pairs
		since        seconds
		limit        uint
		ours, forget bool
	)
	cmd := &cobra.Command{
		Use:     "endings",
		Short:   "List how sandboxes have ended and what they used, latest first",
		Example: "  aenv endings -m job=42 --infrastructure\n  aenv endings -m job=42 --delete",
	}
	a.withNode(cmd, func(ctx context.Context, _ []string) error {
		if filter.Metadata = metadata.values; cmd.Flags().Changed("infrastructure") {
			filter.Infrastructure = &ours
		}
		if since > 0 {
			filter.EndedAfter = time.Now().Add(-since.duration())
		}
		if forget && (filter.Metadata == nil || filter.Infrastructure != nil || filter.Reason != "" || since > 0 || limit > 0) {
			return misusef("--delete needs --metadata, and takes no other filter")
		} else if forget {
			return a.sweep(ctx, sweep{"ending", "Deleted", a.api.DeleteEndings}, filter.Metadata)
		}
		all, err := collect(a.api.Endings(ctx, filter), limit)
		if err != nil {
			return err
		}
		return list(a, all, slices.Concat([]string{"SANDBOX", "ENDED", "REASON", "FAULT"}, usageHeader, []string{"METADATA"}), func(e api.Ending) []string {
			fault := map[bool]string{true: "infrastructure"}[e.Infrastructure]
			return slices.Concat([]string{e.SandboxID, ui.When(e.EndedAt), e.Reason, fault}, usageCells(e.Usage), []string{metadataCell(e.Metadata)})
		})
	})
	metadata = filterFlag(cmd, "only those with this metadata")
	f := cmd.Flags()
	f.StringVar(&filter.Reason, "reason", "", "only those with this `reason`, such as kernel_panic")
	f.BoolVar(&ours, "infrastructure", false, "only those that were the service's fault, or with =false the others")
	f.Var(&since, "since", "only those of the last so long")
	f.UintVar(&limit, "limit", 0, "list at most `N` (default all)")
	f.BoolVar(&forget, "delete", false, "forget them, and their usage")
	return cmd
}

var usageHeader = []string{"RAN", "CPU", "PEAK MEMORY", "STORED"}

func usageCells(u api.Usage) []string {
	span := func(seconds float64) string {
		return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
	}
	return []string{span(u.RunningSeconds), span(u.CPUSeconds), ui.Size(u.PeakMemoryBytes), ui.Size(u.StoredBytes)}
}

func (a *app) usageCommand() *cobra.Command {
	var by string
	cmd := &cobra.Command{
		Use:     "usage",
		Short:   "Add up what sandboxes have used, ended ones too",
		Example: "  aenv usage --by job\n  aenv usage -m job=42 --by task",
	}
	filter := filterFlag(cmd, "only those with this metadata")
	cmd.Flags().StringVar(&by, "by", "", "give a sum for each value of this metadata `key`")
	return a.withNode(cmd, func(ctx context.Context, _ []string) error {
		report, err := a.api.Usage(ctx, filter.values, by)
		if err != nil {
			return err
		} else if !report.DroppedBefore.IsZero() {
			say("aenv: warning: sandboxes that ended before %s may be missing; sandbox.kept_endings keeps more", report.DroppedBefore.Format(time.RFC3339))
		}
		header := append([]string{strings.ToUpper(cmp.Or(by, "group")), "SANDBOXES", "ENDED", "INFRASTRUCTURE"}, usageHeader...)
		return list(a, report.Groups, header, func(g api.UsageGroup) []string {
			return append([]string{g.Value, fmt.Sprint(g.Sandboxes), fmt.Sprint(g.Ended), fmt.Sprint(g.Infrastructure)}, usageCells(g.Usage)...)
		})
	})
}
