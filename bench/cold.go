package bench

import (
	"errors"
	"os"
	"time"

	"github.com/spf13/cobra"

	"aenv/bench/internal/cold"
)

func coldCommand(asJSON *bool) *cobra.Command {
	o := cold.Options{Server: sibling("aenv-server"), Progress: os.Stderr}
	cmd := &cobra.Command{
		Use:   "cold --kernel PATH --base tar:FILE",
		Short: "Time a start from S3 with an empty cache against a warm one (needs root)",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Kernel == "" || o.Base == "" {
				return errors.New("--kernel and --base are required; `make bench-cold` supplies them")
			}
			if o.Rounds < 1 || o.Latency < 0 || o.ImageMiB < 0 || o.ImageMiB > 1<<20 {
				return errors.New("--rounds must be at least 1, --latency not negative, and --image-size from 0 to 1048576")
			}
			report, err := cold.Run(cmd.Context(), o)
			if err != nil {
				return err
			}
			return report.Write(cmd.OutOrStdout(), *asJSON)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Kernel, "kernel", "", "guest kernel, as for aenv-server setup")
	flags.StringVar(&o.Base, "base", "", "root file system with python3, as an uncompressed tar:FILE")
	flags.StringVar(&o.Runtime, "runtime", "auto", "auto, firecracker or qemu")
	flags.Int64Var(&o.ImageMiB, "image-size", 2048, "MiB of files that the base is filled up to")
	flags.DurationVar(&o.Latency, "latency", 20*time.Millisecond, "added to every S3 request")
	flags.IntVar(&o.Rounds, "rounds", 9, "samples, each on a new node")
	return cmd
}
