package disk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"aenv/blockdev/blockd"
)

// session is one life of a block server, whose memory tier starts empty.
type session struct {
	client         *blockd.Client
	ours, baseline *os.File
	buffer         []byte // aligned, as O_DIRECT needs
}

func (b *bench) session(ctx context.Context, frontend string, use func(*session) error) (err error) {
	const run = "bench"
	s, cfg := new(session), b.cfg
	cfg.Disks = frontend
	if s.client, err = blockd.Start(ctx, []string{b.Server, "block-server"}, cfg); err != nil {
		return err
	}
	defer s.client.Close()
	defer func() { err = errors.Join(err, s.client.Shutdown(context.WithoutCancel(ctx))) }()
	files, err := s.client.Open(ctx, run, blockd.Source{Manifest: b.image}, 1<<20)
	if err != nil {
		return err
	}
	plain, err := s.client.ServePlain(ctx, run, b.plain)
	if err != nil {
		return err
	}
	if s.ours, err = os.OpenFile(files.Disks[0], os.O_RDONLY|unix.O_DIRECT, 0); err != nil {
		return err
	}
	defer s.ours.Close()
	if s.baseline, err = os.OpenFile(plain, os.O_RDONLY|unix.O_DIRECT, 0); err != nil {
		return err
	}
	defer s.baseline.Close()
	if s.buffer, err = unix.Mmap(-1, 0, large, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE); err != nil {
		return err
	}
	return errors.Join(use(s), unix.Munmap(s.buffer))
}

// verify reads all of both sides.
func (s *session) verify(want []byte) error {
	for _, f := range []*os.File{s.ours, s.baseline} {
		for off := 0; off < len(want); off += large {
			if _, err := f.ReadAt(s.buffer, int64(off)); err != nil {
				return err
			}
			if !bytes.Equal(s.buffer, want[off:off+large]) {
				return fmt.Errorf("%s has wrong data at %d", f.Name(), off)
			}
		}
	}
	return nil
}
