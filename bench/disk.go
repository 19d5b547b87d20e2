package bench

import (
	"fmt"

	"github.com/spf13/cobra"

	"aenv/bench/internal/disk"
)

func diskCommand(asJSON *bool) *cobra.Command {
	o := disk.Options{Server: sibling("aenv-server")}
	cmd := &cobra.Command{
		Use:   "disk",
		Short: "Time cached reads of a disk against a plain file on the same frontend (needs root)",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Rounds < 1 || o.MiB < 2 || o.MiB > disk.MaxMiB || o.MiB%2 != 0 {
				return fmt.Errorf("--rounds must be at least 1, and --size even and from 2 to %d", disk.MaxMiB)
			}
			report, err := disk.Run(cmd.Context(), o)
			if err != nil {
				return err
			}
			return report.Write(cmd.OutOrStdout(), *asJSON)
		},
	}
	cmd.Flags().Int64Var(&o.MiB, "size", 64, "MiB of data")
	cmd.Flags().IntVar(&o.Rounds, "rounds", 9, "samples, each on a new block server")
	return cmd
}
