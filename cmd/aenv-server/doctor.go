package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"aenv/server"
)

func doctorCommand(configFile *string) *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Check this host, and say how to mend what is missing", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print the findings as JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if os.Geteuid() != 0 {
			return server.ErrNotRoot
		}
		config, err := server.LoadConfig(*configFile, os.Getenv)
		if err != nil {
			return err
		}
		findings := server.Doctor(cmd.Context(), config)
		if *asJSON {
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(findings)
		} else {
			printFindings(cmd.OutOrStdout(), findings)
		}
		if slices.ContainsFunc(findings, func(f server.Finding) bool { return f.Verdict == server.Failure }) {
			return errors.New("a node cannot run here until what failed is mended")
		}
		return err
	}
	return cmd
}

func printFindings(w io.Writer, findings []server.Finding) {
	for _, f := range findings {
		fmt.Fprintf(w, "%-4s  %-12s  %s\n", f.Verdict, f.Check, f.Detail)
		if f.Remedy != "" {
			fmt.Fprintf(w, "%20sto mend: %s\n", "", f.Remedy)
		}
	}
}
