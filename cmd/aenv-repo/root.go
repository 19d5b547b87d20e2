package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"aenv/blockdev/overlaybd"
	"aenv/repo"
	"aenv/repo/location"
)

// version may be set by the linker.
var version string

// app holds the flags that all commands share.
type app struct {
	repo string
	json bool
}

func newRoot() *cobra.Command {
	a := &app{}
	root := &cobra.Command{
		Use:   "aenv-repo",
		Short: "Manage a repository of images and sandbox snapshots",
		Long: "Manage a repository of images and sandbox snapshots, without a server or privileges.\n" +
			"Equal data is stored once, and every byte read is verified.",
		Example: `  aenv-repo init /srv/repo
  export AENV_REPO=/srv/repo
  aenv-repo import tar:rootfs.tar.gz base
  aenv-repo push base /mnt/shared/repo`,
		Version:       buildVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().StringVarP(&a.repo, "repo", "r", "", "the repository: a directory or an s3:// `location` (default $AENV_REPO)")
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print the result as JSON")
	root.AddCommand(a.initCommand(), a.importCommand(), a.exportCommand(), a.pushCommand(), a.pullCommand(), a.publishCommand(),
		a.lsCommand(), a.showCommand(), a.tagCommand(), a.rmCommand(), a.verifyCommand(),
		a.duCommand(), a.logCommand(), a.diffCommand(), a.lsFilesCommand(), a.catCommand(), a.mountCommand(), a.gcCommand(), a.expireCommand())
	return root
}

func buildVersion() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = &debug.BuildInfo{}
	}
	return fmt.Sprintf("%s (repository format %d)", cmp.Or(version, info.Main.Version, "(devel)"), repo.Format)
}

// arguments checks the arguments against the command's Use line, in which
// brackets mark an optional one and dots a repeated one.
func arguments(cmd *cobra.Command, args []string) error {
	want := strings.Fields(cmd.Use)[1:]
	switch {
	case len(args) < len(want) && want[len(args)][0] != '[':
		return fmt.Errorf("missing %s in '%s'", strings.TrimSuffix(want[len(args)], "..."), cmd.Use)
	case len(args) > len(want) && !strings.Contains(cmd.Use, "..."):
		return fmt.Errorf("unexpected argument %q after '%s'", args[len(want)], cmd.Use)
	}
	return nil
}

// withRepo completes a command that works on the repository given by --repo.
func (a *app) withRepo(cmd *cobra.Command, run func(ctx context.Context, r *repo.Repo, args []string) error) *cobra.Command {
	cmd.Args = arguments
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		place := a.repo
		if !cmd.Flags().Changed("repo") { // an empty --repo "$X" must not fall back on another repository
			place = os.Getenv("AENV_REPO")
		}
		if place == "" {
			return errors.New("no repository given: pass --repo or set AENV_REPO")
		}
		r, err := open(cmd.Context(), place)
		if err != nil {
			return explain(err)
		}
		return explain(run(cmd.Context(), r, args))
	}
	return cmd
}

func open(ctx context.Context, place string) (*repo.Repo, error) {
	r, err := location.Open(ctx, place)
	if errors.Is(err, repo.ErrNotFound) {
		return nil, advised{err, fmt.Sprintf("check the path, or run 'aenv-repo init %s'", place)}
	}
	return r, err
}

// advised is an error with its way out.
type advised struct {
	cause  error
	advice string
}

func (e advised) Error() string { return e.cause.Error() + "; " + e.advice }

const mendAdvice = "import, push or pull the same data again to mend it"

// explain turns the error of a command that ran into a failure with a way out.
func explain(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, overlaybd.ErrRemote): // the repository has no part in it
	case errors.Is(err, repo.ErrNotFound):
		err = advised{err, "'aenv-repo ls' lists the names"}
	case errors.Is(err, repo.ErrCorrupt):
		err = advised{err, "run 'aenv-repo verify' on that repository, then " + mendAdvice}
	}
	return failure{err}
}

func isDigest(name string) bool { return strings.HasPrefix(name, "sha256:") }

// onlyNames refuses digests where a name is needed.
func onlyNames(r *repo.Repo, names ...string) error {
	if i := slices.IndexFunc(names, isDigest); i >= 0 {
		return fmt.Errorf("this command takes names; make one with 'aenv-repo --repo %s tag %s NAME'", r, names[i])
	}
	return nil
}

// resolve reads a name or a manifest digest. A digest's Ref has no name.
func resolve(ctx context.Context, r *repo.Repo, name string) (ref repo.Ref, m *repo.Manifest, err error) {
	if isDigest(name) {
		ref.Manifest, err = repo.ParseDigest(name)
	} else {
		ref, err = r.Resolve(ctx, name)
	}
	if err == nil {
		m, err = r.Manifest(ctx, ref.Manifest)
	}
	return ref, m, err
}
