package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"aenv/repo"
)

func (a *app) verifyCommand() *cobra.Command {
	var from string
	var cmd *cobra.Command
	cmd = a.withRepo(&cobra.Command{
		Use:   "verify [NAME...]",
		Short: "Read and check everything that names need, and mend it from another repository",
		Long: `Read and check everything that the given names or manifest digests need, or all names.
Lists each damaged object with the names that it affects, and then exits with 1.

--repair-from fetches only what is lost, by digest, whatever REMOTE calls it. It then
checks again, and exits with 1 only if damage remains.`,
		Example: "  aenv-repo verify\n  aenv-repo verify base --json\n  aenv-repo verify --repair-from /mnt/shared/repo",
	}, func(ctx context.Context, r *repo.Repo, names []string) error {
		if cmd.Flags().Changed("repair-from") {
			return a.runRepair(ctx, r, from, names)
		}
		return a.runVerify(ctx, r, names)
	})
	cmd.Flags().StringVar(&from, "repair-from", "", "mend damage from the repository `REMOTE`")
	return cmd
}

func (a *app) runVerify(ctx context.Context, r *repo.Repo, names []string) error {
	p := startProgress("Verifying")
	report, err := r.Verify(ctx, names, p.set)
	p.finish()
	if err != nil {
		return err
	}
	if err := a.result(report, "%s", reportText(report)); err != nil {
		return err
	}
	return remaining(r, report, "pass --repair-from REMOTE, or "+mendAdvice)
}

func (a *app) runRepair(ctx context.Context, r *repo.Repo, from string, names []string) error {
	remote, err := open(ctx, from)
	if err != nil {
		return err
	}
	p := startProgress("Verifying")
	report, err := r.Repair(ctx, remote, names, p.set)
	p.finish()
	if err != nil {
		return err
	}
	text := damageText("Mended", "Affected", report.Mended)
	if len(report.Mended)+len(report.Damage) > 0 {
		text += fmt.Sprintf("Fetched %s from %s\n", size(report.FetchedBytes), remote)
	}
	if err := a.result(report, "%s%s", text, reportText(&report.Report)); err != nil {
		return err
	}
	return remaining(r, &report.Report, fmt.Sprintf("%s cannot supply that: try another repository, or %s", remote, mendAdvice))
}

func damageText(state, affects string, damage []repo.Damage) string {
	var text strings.Builder
	for _, d := range damage {
		fmt.Fprintf(&text, "%s: %s: %s\n  %s: %s\n", state, d.Key, printable(d.Cause), affects, cmp.Or(strings.Join(d.Names, ", "), "no checked name"))
	}
	return text.String()
}

func reportText(report *repo.Report) string {
	verdict := "no damage"
	if len(report.Damage) > 0 {
		verdict = count(len(report.Damage), "damaged object")
	}
	return fmt.Sprintf("%sChecked %s, %s and %s (%s): %s", damageText("Damaged", "Affects", report.Damage),
		count(report.Names, "name"), count(report.Layers, "layer"), count(report.Packs, "pack"), size(report.Bytes), verdict)
}

// remaining returns an error if the report holds any damage.
func remaining(r *repo.Repo, report *repo.Report, advice string) error {
	if len(report.Damage) == 0 {
		return nil
	}
	return fmt.Errorf("%s has %s, starting with %s; %s", r, count(len(report.Damage), "damaged object"), report.Damage[0].Key, advice)
}
