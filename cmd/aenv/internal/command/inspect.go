package command

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
	"aenv/server/client"
)

func warnUnless(flushed bool) {
	if !flushed {
		say("aenv: warning: a guest had not flushed its files, so its latest writes may be missing")
	}
}

// inspects completes a command that reads a snapshot's files.
func (a *app) inspects(cmd *cobra.Command, scope *client.Scope, run action) *cobra.Command {
	cmd.ValidArgsFunction = inTurn(a.live(a.snapshotIDs, a.templateNames))
	cmd.Flags().StringVar(&scope.Disk, "disk", "", "read this `drive`, such as drive1, in place of the root disk")
	return a.withNode(cmd, run)
}

func (a *app) snapshotFilesCommand() *cobra.Command {
	var scope client.Scope
	cmd := a.inspects(&cobra.Command{Use: "files SNAPSHOT [PATH]", Short: "List a snapshot's files, without starting it"}, &scope, func(ctx context.Context, args []string) error {
		scope.Path = append(args, "")[1]
		pages, err := collect(a.api.Files(ctx, args[0], scope), 0)
		if err != nil {
			return err
		}
		warnUnless(pages[0].Flushed)
		var all []api.File
		for _, page := range pages {
			all = append(all, page.Files...)
		}
		return list(a, all, []string{"PATH", "TYPE", "MODE", "OWNER", "SIZE", "TARGET"}, func(f api.File) []string {
			return []string{f.Path, f.Type, fmt.Sprintf("%04o", f.Mode), fmt.Sprint(f.UID, ":", f.GID), ui.Size(f.Size), f.Target}
		})
	})
	cmd.Flags().BoolVar(&scope.Shallow, "shallow", false, "leave out what subdirectories hold")
	return cmd
}

func (a *app) snapshotCatCommand() *cobra.Command {
	var scope client.Scope
	return a.inspects(&cobra.Command{Use: "cat SNAPSHOT PATH", Short: "Write a snapshot's file to stdout, without starting it"}, &scope, func(ctx context.Context, args []string) error {
		scope.Path = args[1]
		flushed, err := a.api.ReadFile(ctx, args[0], scope, os.Stdout)
		warnUnless(flushed || err != nil)
		return err
	})
}

func (a *app) snapshotDiffCommand() *cobra.Command {
	var scope client.Scope
	var patches bool
	cmd := a.inspects(&cobra.Command{
		Use:     "diff FROM TO [PATH]",
		Short:   "Show the files in which two snapshots differ, without starting them",
		Example: "  aenv snapshot diff prepared solved /work/repo --patch | git apply",
	}, &scope, func(ctx context.Context, args []string) error {
		scope.Path = append(args, "")[2]
		pages, err := collect(a.api.Diff(ctx, args[0], args[1], scope, patches), 0)
		if err != nil {
			return err
		}
		warnUnless(pages[0].Flushed)
		var all []api.FileChange
		for _, page := range pages {
			all = append(all, page.Changes...)
		}
		if patches && a.format != asJSON {
			return printPatches(all)
		}
		return list(a, all, []string{"PATH", "CHANGE"}, func(c api.FileChange) []string { return []string{c.Path, c.Kind} })
	})
	cmd.Flags().BoolVarP(&patches, "patch", "p", false, "print a patch, for 'git apply' in that directory")
	cmd.Flags().BoolVar(&scope.GitIgnore, "gitignore", false, "leave out the files that git ignores in TO")
	return cmd
}

func printPatches(changes []api.FileChange) error {
	var out strings.Builder
	onTerminal := ui.IsTerminal(os.Stdout)
	for _, c := range changes {
		for line := range strings.Lines(c.Patch) {
			if onTerminal {
				line = ui.Printable(strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", "    ")) + "\n"
			}
			out.WriteString(line)
		}
	}
	_, err := fmt.Print(out.String())
	return err
}
