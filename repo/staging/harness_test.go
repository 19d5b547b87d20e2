package staging

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/posixfs"
)

const (
	pageSize   = 4096
	volumeSize = 1024 * pageSize
)

// pages is a File. On disk each page follows its offset.
type pages map[int64][]byte

func randomPages(seed uint64, first, count int64) pages {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	rng, p := rand.NewChaCha8(key), pages{}
	for i := first; i < first+count; i++ {
		p[i*pageSize] = make([]byte, pageSize)
		_, _ = rng.Read(p[i*pageSize])
	}
	return p
}

func loadPages(path string) (File, error) {
	data, err := os.ReadFile(path)
	if len(data)%(8+pageSize) != 0 {
		return nil, errors.New("cut short")
	}
	p := pages{}
	for entry := range slices.Chunk(data, 8+pageSize) {
		p[int64(binary.LittleEndian.Uint64(entry))] = entry[8:]
	}
	return p, err
}

func (p pages) encode() (data []byte) {
	for off, page := range p {
		data = append(binary.LittleEndian.AppendUint64(data, uint64(off)), page...)
	}
	return data
}

func (p pages) Next(off, end int64) (from, to int64) {
	for page := off - off%pageSize; page < end; page += pageSize {
		if p[page] != nil {
			return max(off, page), min(end, page+pageSize)
		}
	}
	return end, end
}

func (p pages) Read(b []byte, off int64) error {
	copy(b, p[off-off%pageSize][off%pageSize:])
	return nil
}

func (pages) Close() error { return nil }

// faultyStore passes each write to a hook first.
type faultyStore struct {
	store.Store
	hook atomic.Pointer[func(context.Context) error]
}

func (s *faultyStore) onWrite(hook func(context.Context) error) { s.hook.Store(&hook) }
func (s *faultyStore) heal()                                    { s.onWrite(func(context.Context) error { return nil }) }

func (s *faultyStore) Put(ctx context.Context, key string, data []byte) error {
	if err := (*s.hook.Load())(ctx); err != nil {
		return err
	}
	return s.Store.Put(ctx, key, data)
}

func (s *faultyStore) Create(ctx context.Context, key string, data []byte) error {
	if err := (*s.hook.Load())(ctx); err != nil {
		return err
	}
	return s.Store.Create(ctx, key, data)
}

type node struct {
	*testing.T
	cfg      Config
	store    *faultyStore
	repo     *repo.Repo
	area     *Area
	uploaded atomic.Int64 // plain bytes of chunks, index pages included
}

func newNode(t *testing.T) *node {
	dir, err := posixfs.Open(t.TempDir())
	require.NoError(t, err)
	n := &node{T: t, store: &faultyStore{Store: dir}}
	n.store.heal()
	n.repo, err = repo.Init(t.Context(), n.store)
	require.NoError(t, err)
	n.cfg = Config{Dir: t.TempDir(), Boot: "first", Load: loadPages}
	n.cfg.Stored = func(_ repo.Chunk, _, plain []byte) { n.uploaded.Add(int64(len(plain))) }
	n.open()
	t.Cleanup(n.crash)
	return n
}

func (n *node) open() {
	var err error
	n.area, err = Open(n.cfg, n.repo)
	require.NoError(n, err)
}

// crash stops the area's goroutines and leaves its directory as it is.
func (n *node) crash() {
	n.area.cancel()
	n.area.workers.Wait()
}

// run is a lineage and what its volume should hold.
type run struct {
	*Lineage
	want pages
}

func (n *node) boot() *run {
	m := &repo.Manifest{Volumes: []repo.Volume{{Name: repo.MemoryVolume, Size: volumeSize}}}
	return &run{n.area.FromManifest(repo.Digest{}, m), pages{}}
}

func (n *node) resume(name string, want pages) *run {
	l, err := n.area.FromCapture(name)
	require.NoError(n, err)
	return &run{l, maps.Clone(want)}
}

func (n *node) seal(r *run, name string, shared bool, p pages) {
	_, err := r.Begin(n.Context(), name, 0)
	require.NoError(n, err)
	require.NoError(n, r.Seal(name, Seal{Shared: shared}, func(dir string) ([]Delta, error) {
		path := filepath.Join(dir, "memory")
		return []Delta{{Volume: repo.MemoryVolume, File: p, Path: path}}, os.WriteFile(path, p.encode(), 0o600)
	}))
	maps.Copy(r.want, p)
}

// commit checks what the capture is committed as.
func (n *node) commit(name string, want pages) (repo.Digest, *repo.Manifest) {
	digest, err := n.area.Commit(n.Context(), name)
	require.NoError(n, err)
	m, err := n.repo.Manifest(n.Context(), digest)
	require.NoError(n, err)
	flat, got := make([]byte, volumeSize), make([]byte, volumeSize)
	for off, page := range want {
		copy(flat[off:], page)
	}
	require.NoError(n, n.volume(m).ReadAt(n.Context(), got, 0))
	require.True(n, bytes.Equal(flat, got), "capture %s was committed with other content", name)
	return digest, m
}

func (n *node) volume(m *repo.Manifest) *repo.Stack {
	s, err := n.repo.NewReader(n.repo).Volume(n.Context(), m.Volumes[0])
	require.NoError(n, err)
	return s
}

func (n *node) stagedBytes() int64 {
	bytes, err := n.area.Bytes()
	require.NoError(n, err)
	return bytes
}

// files lists the names of the regular files in staging.
func (n *node) files() (names []string) {
	_ = filepath.WalkDir(n.cfg.Dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && entry.Name() != ownerFile {
			names = append(names, entry.Name())
		}
		return err
	})
	return names
}
