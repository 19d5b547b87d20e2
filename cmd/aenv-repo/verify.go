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
	return a.withRepo(&cobra.Command{
		Use:   "verify [NAME...]",
		Short: "Read and check everything that names need",
		Long: `Read and check everything that the given names need, or all names.
Lists each damaged object with the names that it affects, and then exits with 1.`,
		Example: "  aenv-repo verify\n  aenv-repo verify base --json",
	}, a.runVerify)
}

func (a *app) runVerify(ctx context.Context, r *repo.Repo, names []string) error {
	if err := onlyNames(r, names...); err != nil {
		return err
	}
	p := startProgress("Verifying")
	report, err := r.Verify(ctx, names, p.set)
	p.finish()
	if err != nil {
		return err
	}
	var text strings.Builder
	for _, d := range report.Damage {
		fmt.Fprintf(&text, "Damaged: %s: %s\n  Affects: %s\n", d.Key, printable(d.Cause), cmp.Or(strings.Join(d.Names, ", "), "no checked name"))
	}
	verdict := "no damage"
	if len(report.Damage) > 0 {
		verdict = count(len(report.Damage), "damaged object")
	}
	err = a.result(report, "%sChecked %s, %s and %s (%s): %s", &text,
		count(report.Names, "name"), count(report.Layers, "layer"), count(report.Packs, "pack"), size(report.Bytes), verdict)
	if err == nil && len(report.Damage) > 0 {
		return fmt.Errorf("%s has %s, starting with %s; %s", r, verdict, report.Damage[0].Key, mendAdvice)
	}
	return err
}
