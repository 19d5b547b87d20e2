package build

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
	"aenv/server/internal/transcript"
)

// builder is the machine in which a build's steps run.
type builder struct {
	*machine.Machine
	daemon  *guest.Daemon
	uploads *Uploads
}

// startBuilder gives the guest no defaults, since each step brings its own.
func (s *Service) startBuilder(ctx context.Context, disk repo.Digest, image *repo.Image) (*builder, error) {
	token := rand.Text()
	m, err := s.opts.Host.Start(ctx, machine.Launch{
		Run: "build." + rand.Text()[:12], Source: blockd.Source{Manifest: disk}, Model: s.opts.Host.Model(image.CPUs, image.MemoryMiB),
		Init: guest.Init{AccessToken: token, Drives: template.InitOf(image).Drives},
	})
	if err != nil {
		return nil, fmt.Errorf("the builder does not boot: %w", err)
	}
	return &builder{m, guest.NewDaemon(m, token), s.Uploads}, nil
}

// do ends early if the guest does, and then says why.
func (b *builder) do(ctx context.Context, w *work, show func(line string)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(b.Alive(), func() { cancel(fmt.Errorf("the builder stopped: %w", b.Err())) })()
	err := b.doParts(ctx, w, show)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (b *builder) doParts(ctx context.Context, w *work, show func(line string)) error {
	if w.Account != nil {
		if err := b.daemon.AddUser(ctx, *w.Account); err != nil {
			return err
		}
	}
	for _, dir := range w.Dirs {
		if err := b.daemon.MakeDir(ctx, dir.User, dir.Path); err != nil {
			return err
		}
	}
	switch {
	case w.Command != nil:
		return b.run(ctx, *w.Command, show)
	case w.Copy != nil:
		archive, err := b.uploads.open(w.FilesHash)
		if err != nil {
			return err
		}
		defer archive.Close()
		return b.daemon.Copy(ctx, *w.Copy, archive)
	case w.FreeBytes > 0:
		return b.checkFree(ctx, w.FreeBytes)
	}
	return nil
}

// run words its errors as E2B does, since callers match them.
func (b *builder) run(ctx context.Context, cmd guest.Command, show func(line string)) error {
	err := transcript.Run(ctx, b.daemon, cmd, show)
	if errors.Is(err, guest.ErrUnknownUser) {
		err = fmt.Errorf("command failed: unauthenticated: invalid username: '%s'", brief(cmd.User))
	}
	if err != nil {
		return fmt.Errorf("failed to run command '%s': %w", brief(cmd.Script+strings.Join(cmd.Args, " ")), err)
	}
	return nil
}

func (b *builder) checkFree(ctx context.Context, want int64) error {
	metrics, err := b.Metrics(ctx)
	if free := metrics.DiskTotal - metrics.DiskUsed; err == nil && free < want {
		return fmt.Errorf("the disk has %d MiB free, and minFreeDiskMb is %d: a disk gets its size when its image is pulled, so build from the image and ask for more", free>>20, want>>20)
	}
	return err
}
