// Package bench is the command line of aenv-bench, which measures aenv beside
// its baselines in one run.
package bench

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"aenv/bench/internal/sandbox"
)

// Command returns the aenv-bench command.
func Command() *cobra.Command {
	root := &cobra.Command{
		Use: "aenv-bench", Short: "Measure aenv beside its baselines, in one run",
		SilenceUsage: true, SilenceErrors: true,
	}
	asJSON := root.PersistentFlags().Bool("json", false, "print the results as JSON")
	root.AddCommand(sandboxCommand(asJSON), storageCommand(asJSON), coldCommand(asJSON), diskCommand(asJSON))
	return root
}

// sibling returns the path of a program that lies beside this one.
func sibling(name string) string {
	exe, _ := os.Executable()
	return filepath.Join(filepath.Dir(exe), name)
}

func sandboxCommand(asJSON *bool) *cobra.Command {
	o := sandbox.Options{Server: sibling("aenv-server"), Progress: os.Stderr}
	cmd := &cobra.Command{
		Use:   "sandbox --kernel PATH --base SOURCE",
		Short: "Time create, resume, pause, snapshot and fork against the bare VMM (needs root)",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Kernel == "" || o.Base == "" {
				return errors.New("--kernel and --base are required; `make bench` supplies them")
			}
			if o.Rounds < 1 {
				return errors.New("--rounds must be at least 1")
			}
			report, err := sandbox.Run(cmd.Context(), o)
			if err != nil {
				return err
			}
			return report.Write(cmd.OutOrStdout(), *asJSON)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Kernel, "kernel", "", "guest kernel, as for aenv-server setup")
	flags.StringVar(&o.Base, "base", "", "base image, as for aenv-server setup")
	flags.StringVar(&o.Runtime, "runtime", "auto", "auto, firecracker or qemu")
	flags.Int64Var(&o.CPUs, "cpus", 2, "vCPUs of each guest")
	flags.Int64Var(&o.MemoryMB, "memory", 1024, "memory of each guest, in MiB")
	flags.BoolVar(&o.Verbose, "verbose", false, "print each sample, and the node's log")
	flags.StringVar(&o.Keep, "keep", "", "keep the node's state in this `directory`, which spares the next run the set-up")
	flags.IntVar(&o.Rounds, "rounds", 20, "samples of each measure")
	flags.IntVar(&o.Forks, "forks", 16, "width of the wide fork, measured every fifth round; 0 leaves it out")
	return cmd
}
