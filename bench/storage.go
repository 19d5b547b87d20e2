package bench

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"aenv/bench/internal/storage"
)

func storageCommand(asJSON *bool) *cobra.Command {
	o := storage.Options{Program: sibling("aenv-repo"), Progress: os.Stderr}
	cmd := &cobra.Command{
		Use:   "storage --rootfs TAR",
		Short: "Measure the repository's speed, sharing, store requests and collection",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Rootfs == "" {
				return errors.New("--rootfs is required; `make bench-storage` supplies it")
			}
			if min(o.Rounds, o.Scale, o.Tasks) < 1 || o.Snapshots < 100 {
				return errors.New("--rounds, --scale and --tasks must be at least 1, and --snapshots at least 100")
			}
			report, err := storage.Run(cmd.Context(), o)
			if err != nil {
				return err
			}
			return report.Write(cmd.OutOrStdout(), *asJSON)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Rootfs, "rootfs", "", "a root file system, as a plain tar")
	flags.StringVar(&o.Restic, "restic", "restic", "the restic program")
	flags.StringVar(&o.Dir, "dir", "", "where to write, on the disk to be measured (default $TMPDIR)")
	flags.StringSliceVar(&o.Parts, "parts", storage.Parts, "what to measure")
	flags.IntVar(&o.Rounds, "rounds", 3, "samples of each import and export")
	flags.IntVar(&o.Scale, "scale", 10, "how many times larger the second disk is; 1 leaves it out")
	flags.IntVar(&o.Tasks, "tasks", 20, "task images on one base")
	flags.IntVar(&o.Snapshots, "snapshots", 100000, "snapshots in the large repository")
	return cmd
}
