package bench

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"aenv/bench/internal/control"
)

func clusterCommand(asJSON *bool) *cobra.Command {
	o := control.Options{Server: sibling("aenv-server")}
	cmd := &cobra.Command{
		Use:   "cluster",
		Short: "Measure a real scheduler, etcd and gateway under many simulated nodes, beside ten",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Nodes <= control.Few || o.Claims < 1 || o.Rounds < 1 || o.Time <= 0 {
				return errors.New("--nodes must be above 10, and --claims, --rounds and --time above 0")
			}
			o.Progress = cmd.ErrOrStderr()
			report, err := control.Run(cmd.Context(), o)
			if err != nil {
				return err
			}
			return report.Write(cmd.OutOrStdout(), *asJSON)
		},
	}
	cmd.Flags().IntVar(&o.Nodes, "nodes", 1000, "simulated nodes")
	cmd.Flags().IntVar(&o.Claims, "claims", 50_000, "paused sandboxes to enter into etcd")
	cmd.Flags().IntVar(&o.Rounds, "rounds", 3, "samples of each rate")
	cmd.Flags().DurationVar(&o.Time, "time", 4*time.Second, "the length of a sample")
	return cmd
}
