// Package disk measures cached reads through the block server, beside a plain file
// that the same server passes through the same frontend.
package disk

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"aenv/bench/internal/report"
	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/repo/location"
)

// MaxMiB fits the smallest memory tier.
const MaxMiB = 96

// Options describes a run.
type Options struct {
	Server string // aenv-server
	MiB    int64  // even, and at most MaxMiB
	Rounds int
}

type bench struct {
	Options
	cfg   blockd.Config
	data  []byte
	plain string // a file that holds data
	image repo.Digest
}

// Run measures each frontend that the host has.
func Run(ctx context.Context, o Options) (*report.Report, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the block server needs root; `make bench-disk` uses sudo")
	}
	dir, err := os.MkdirTemp("", "aenv-bench-disk.")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	b := &bench{Options: o, plain: filepath.Join(dir, "plain"), cfg: blockd.Config{
		Repo: filepath.Join(dir, "repo"), RunDir: filepath.Join(dir, "run"), StagingDir: filepath.Join(dir, "staging"),
		CacheDir: filepath.Join(dir, "cache"), CacheBytes: 1 << 30,
	}}
	if err := b.store(ctx); err != nil {
		return nil, err
	}
	frontends := []string{blockd.FUSE}
	// This fills the disk cache, which a shutdown writes out.
	err = b.session(ctx, blockd.Auto, func(s *session) error {
		status, err := s.client.Status(ctx)
		if status.Disks == blockd.Ublk {
			frontends = append(frontends, blockd.Ublk)
		}
		return errors.Join(err, s.verify(b.data))
	})
	if err != nil {
		return nil, err
	}
	r := report.New(fmt.Sprintf("%d MiB of program code; one reader, with O_DIRECT; frontends here: %v", o.MiB, frontends))
	for _, frontend := range frontends {
		measures := newMeasures(o.MiB << 20)
		for round := range o.Rounds {
			if err := b.session(ctx, frontend, func(s *session) error { return s.round(ctx, measures, round) }); err != nil {
				return nil, err
			}
		}
		for _, m := range measures {
			r.Add(frontend+", "+m.name(), "MiB/s", m.ours, "plain file", m.baseline)
		}
	}
	return r, nil
}

// store makes the data, as an image and as a plain file. It repeats the server's
// executable, which compresses like a root file system, with no two chunks alike.
func (b *bench) store(ctx context.Context) error {
	program, err := os.ReadFile(b.Server)
	if err != nil {
		return err
	}
	b.data = make([]byte, b.MiB<<20)
	for off := 0; off < len(b.data); off += repo.MaxChunk {
		copy(b.data[off:off+repo.MaxChunk], program[off%len(program):])
	}
	for off := 0; off < len(b.data); off += small { // a block of zeros would not be stored
		binary.LittleEndian.PutUint64(b.data[off:], uint64(off+1))
	}
	if err := os.WriteFile(b.plain, b.data, 0o600); err != nil {
		return err
	}
	r, err := location.Init(ctx, b.cfg.Repo)
	if err != nil {
		return err
	}
	w := r.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	layer := w.NewLayer()
	if err := layer.Write(0, b.data); err != nil {
		return err
	}
	digest, err := layer.Finish()
	if err != nil {
		return err
	}
	b.image, err = w.Commit(&repo.Manifest{Volumes: []repo.Volume{{Name: repo.RootVolume, Size: int64(len(b.data)), Layers: []repo.Digest{digest}}}})
	return err
}
