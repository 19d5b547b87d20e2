package main

import (
	"context"
	"fmt"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"aenv/blockdev/overlaybd"
	"aenv/blockdev/registry"
	"aenv/cmd/aenv-repo/internal/volumefs"
	"aenv/repo"
)

func (a *app) mountCommand() *cobra.Command {
	var access registry.Options
	cmd := a.withRepo(&cobra.Command{
		Use:   "mount [NAME] DIR",
		Short: "Show volumes as read-only raw images, read on demand",
		Long: `Mount the volumes of NAME, which may be a manifest digest, as DIR/VOLUME.raw, or those of
all names as DIR/NAME/VOLUME.raw. It runs until Ctrl-C, which unmounts, and needs FUSE.`,
		Example: "  aenv-repo mount base /mnt/base &\n  e2fsck -fn /mnt/base/rootfs.raw",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		remote := overlaybd.NewRemote(access, nil)
		defer remote.Close()
		return a.runMount(ctx, r, remote.Open, args)
	})
	registryFlags(cmd, &access)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return fmt.Errorf("missing DIR in '%s'", cmd.Use)
		} else if len(args) == 1 {
			return nil
		}
		return arguments(cmd, args)
	}
	return cmd
}

func (a *app) runMount(ctx context.Context, r *repo.Repo, remote repo.RemoteOpener, args []string) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP) // a closed terminal must not leave a dead mount
	defer stop()
	options := volumefs.Options{Remote: remote, Failed: func(err error) { complain(err.Error()) }}
	what, dir := "all names", args[len(args)-1]
	if len(args) == 2 {
		ref, _, err := resolve(ctx, r, args[0])
		if err != nil {
			return err
		}
		what, options.Only = args[0], &ref
	}
	mount, err := volumefs.Open(ctx, r, dir, options)
	if err != nil {
		return err
	}
	signal.Ignore(syscall.SIGPIPE) // nor must a closed pipe
	_ = a.result(map[string]string{"directory": dir}, "Mounted %s on %s; Ctrl-C unmounts", what, dir)
	return mount.Wait(ctx)
}
