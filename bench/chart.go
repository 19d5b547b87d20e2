package bench

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"aenv/bench/internal/report"
)

// reportsCommand passes on results that --json has written.
func reportsCommand(use, short string, run func(*cobra.Command, []report.Report) error) *cobra.Command {
	return &cobra.Command{
		Use: use + " FILE...", Short: short, Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error {
			reports := make([]report.Report, len(paths))
			for i, path := range paths {
				data, err := os.ReadFile(path)
				if err != nil {
					return err
				}
				if err := json.Unmarshal(data, &reports[i]); err != nil {
					return fmt.Errorf("%s is not the output of --json: %w", path, err)
				}
			}
			return run(cmd, reports)
		},
	}
}

func chartCommand() *cobra.Command {
	return reportsCommand("chart", "Draw the results of --json against their targets, as SVG", func(cmd *cobra.Command, reports []report.Report) error {
		return report.Chart(cmd.OutOrStdout(), reports...)
	})
}

func showCommand() *cobra.Command {
	return reportsCommand("show", "Print the results of --json as tables", func(cmd *cobra.Command, reports []report.Report) error {
		for _, r := range reports {
			if err := r.Write(cmd.OutOrStdout(), false); err != nil {
				return err
			}
		}
		return nil
	})
}
