package main

import (
	"context"
	"errors"
	"math"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"aenv/blockdev/image"
	"aenv/repo"
)

func (a *app) importCommand() *cobra.Command {
	var opts image.Options
	cmd := a.withRepo(&cobra.Command{
		Use:   "import SOURCE NAME",
		Short: "Store a disk image, a root file system or a container image",
		Long: `Store SOURCE under NAME. An existing name moves, once all the data is durable.

SOURCE is one of:
  PATH                       a raw disk image or a block device
  overlaybd:FILE[,FILE...]   overlaybd layers, lowest first
  tar:FILE                   a root file system, plain or compressed; tar:- is standard input
  oci:DIR[:TAG]              an image in an OCI layout
  docker://REF               an image in a registry, with Docker's credentials
  docker-archive:FILE[:TAG]  an image from 'docker save', plain or compressed
  oci-archive:FILE[:TAG]     likewise, a tar of an OCI layout

An archive with one image is also recognized as PATH, tar:FILE or tar:-.
Disks and overlaybd-native images keep their bytes. The rest become an ext4 volume.`,
		Example: `  aenv-repo import disk.raw base
  aenv-repo import --size 20G tar:rootfs.tar.zst tasks/1234
  aenv-repo import --platform linux/arm64 oci:./layout:latest python:3.13
  aenv-repo import docker://python:3.13-slim python
  aenv-repo import --lazy docker://registry.example/task:1-overlaybd task`,
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		return a.runImport(ctx, r, args[0], args[1], opts)
	})
	cmd.Flags().Var((*sizeFlag)(&opts.Size), "size", "the volume's size, such as 20G (default: a disk's own, else 10G or more)")
	cmd.Flags().StringVar(&opts.Platform, "platform", "", "the `OS/ARCH` to take from an OCI source (default: Linux on this architecture)")
	cmd.Flags().BoolVar(&opts.Lazy, "lazy", false, "leave an overlaybd-native image in its registry, to be read on demand")
	registryFlags(cmd, &opts.Registry)
	return cmd
}

func (a *app) runImport(ctx context.Context, r *repo.Repo, source, name string, opts image.Options) error {
	if source == "tar:-" && isTerminal(os.Stdin) {
		return errors.New("standard input is a terminal; pipe a tar into tar:-")
	}
	p := startProgress("Importing")
	p.total.Store(sourceBytes(source))
	opts.Progress = p.set
	result, err := image.Import(ctx, r, source, name, opts)
	p.finish()
	if err != nil {
		return err
	}
	s := result.Stats
	if opts.Lazy && !a.json {
		return a.result(nil, "Imported %s (%s)\nIts layers stay in the registry, which must keep them", name, result.Ref.Manifest)
	}
	return a.result(struct {
		repo.Ref
		repo.Stats
	}{result.Ref, s}, "Imported %s (%s)\nAdded %s, stored as %s; shared %s",
		name, result.Ref.Manifest, size(s.NewBytes), size(s.StoredBytes), size(s.SharedBytes))
}

// sourceBytes estimates how much an import reads, and returns 0 if it cannot.
func sourceBytes(source string) int64 {
	path, isTar := strings.CutPrefix(source, "tar:")
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return 0
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && !isTar {
		return min(info.Size(), stat.Blocks*512) // holes are not read
	}
	return info.Size()
}

// sizeFlag is a number of bytes. As with truncate(1), G and GiB are 2^30 and GB is 10^9.
type sizeFlag int64

func (s *sizeFlag) Type() string   { return "size" }
func (s *sizeFlag) String() string { return strconv.FormatInt(int64(*s), 10) }

func (s *sizeFlag) Set(text string) error {
	if strings.TrimRight(text, "KMGTPEkmgtpe") != text {
		text += "iB"
	}
	n, err := humanize.ParseBytes(text)
	if err != nil || n == 0 || n > math.MaxInt64 || strings.Contains(text, ",") {
		return errors.New("want a size such as 512M or 20G")
	}
	*s = sizeFlag(n)
	return nil
}
