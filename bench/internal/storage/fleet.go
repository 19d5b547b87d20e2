package storage

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/posixfs"
)

const (
	fleetBase  = 256 << 10 // bytes
	fleetBatch = 100       // snapshots of one Writer
)

// fleet is a repository of many snapshots, written straight into the directory
// that the S3 server serves.
type fleet struct {
	repo  *repo.Repo
	base  []byte
	layer repo.Digest
	size  int
}

// unsynced is a directory store whose writes are neither atomic nor durable. Each
// key has only one writer.
type unsynced struct{ store.Store }

func (u unsynced) Put(_ context.Context, key string, data []byte) error {
	path := filepath.Join(u.String(), key)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o644)
}

func (u unsynced) Create(ctx context.Context, key string, data []byte) error {
	return u.Put(ctx, key, data)
}

func (u unsynced) Delete(_ context.Context, key string) error {
	path := filepath.Join(u.String(), key)
	err := os.RemoveAll(path)
	_ = os.Remove(filepath.Dir(path)) // if it is empty
	return err
}

func newFleet(ctx context.Context, dir string) (*fleet, error) {
	files, err := posixfs.Open(dir)
	if err != nil {
		return nil, err
	}
	f := &fleet{base: make([]byte, fleetBase)}
	if f.repo, err = repo.Init(ctx, unsynced{files}); err != nil {
		return nil, err
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(f.base) // never fails
	w := f.repo.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	if f.layer, err = writeLayer(w, f.base); err != nil {
		return nil, err
	}
	return f, w.Flush()
}

func writeLayer(w *repo.Writer, data []byte) (repo.Digest, error) {
	layer := w.NewLayer()
	if err := layer.Write(0, data); err != nil {
		return repo.Digest{}, err
	}
	return layer.Finish()
}

// snapshotName looks like the random IDs that a node gives out.
func snapshotName(n int) string { return "snapshots/" + repo.Sum(fmt.Append(nil, n)).Hex()[:20] }

// contents is the base with the snapshot's name written over its start.
func (f *fleet) contents(n int) []byte {
	data := slices.Clone(f.base)
	copy(data, snapshotName(n))
	return data
}

func (f *fleet) growTo(ctx context.Context, size int) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for from := f.size; from < size; from += fleetBatch {
		group.Go(func() error { return f.add(ctx, from, min(size, from+fleetBatch)) })
	}
	f.size = size
	return group.Wait()
}

func (f *fleet) add(ctx context.Context, from, to int) error {
	w := f.repo.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	layers := make([]repo.Digest, to-from)
	for i := range layers {
		var err error
		if layers[i], err = writeLayer(w, []byte(snapshotName(from+i))); err != nil {
			return err
		}
	}
	for i, layer := range layers {
		root := repo.Volume{Name: repo.RootVolume, Size: fleetBase, Layers: []repo.Digest{f.layer, layer}}
		d, err := w.Commit(&repo.Manifest{Volumes: []repo.Volume{root}})
		if err == nil {
			_, err = f.repo.SetName(ctx, repo.Ref{Name: snapshotName(from + i), Manifest: d})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
