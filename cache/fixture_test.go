package cache

import (
	"bytes"
	"context"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/posixfs"
)

// noMemory is too small a memory tier for any chunk.
const noMemory = 1

// spyStore counts reads, and lets a test delay or fail them.
type spyStore struct {
	store.Store
	gets   atomic.Int64
	before func(ctx context.Context, key string) error
}

func (s *spyStore) Get(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	s.gets.Add(1)
	if s.before != nil {
		if err := s.before(ctx, key); err != nil {
			return nil, err
		}
	}
	return s.Store.Get(ctx, key, offset, length)
}

type fixture struct {
	testing.TB
	store *spyStore
	repo  *repo.Repo
	dir   string // for the cache
	seed  *rand.ChaCha8
}

func newFixture(t testing.TB) *fixture {
	s, err := posixfs.Open(t.TempDir())
	require.NoError(t, err)
	f := &fixture{TB: t, store: &spyStore{Store: s}, dir: filepath.Join(t.TempDir(), "cache"), seed: rand.NewChaCha8([32]byte{})}
	f.repo, err = repo.Init(t.Context(), f.store)
	require.NoError(t, err)
	return f
}

func (f *fixture) open(memory int64) *Cache {
	c, err := Open(Config{Dir: f.dir, Bytes: MinBytes, MemoryBytes: memory}, f.repo)
	require.NoError(f, err)
	f.Cleanup(func() { c.Close() })
	return c
}

// data returns n new contents, of which every fourth compresses.
func (f *fixture) data(n, size int) [][]byte {
	data := make([][]byte, n)
	for i := range data {
		data[i] = make([]byte, size)
		_, _ = f.seed.Read(data[i])
		if i%4 == 3 {
			clear(data[i][size/2:])
		}
	}
	return data
}

func (f *fixture) commit(opts repo.WriterOptions, data [][]byte) []repo.Chunk {
	w := f.repo.NewWriter(f.Context(), opts)
	defer w.Close()
	var put []*repo.Chunk
	for _, d := range data {
		c, err := w.Put(d)
		require.NoError(f, err)
		put = append(put, c)
	}
	require.NoError(f, w.Flush())
	chunks := make([]repo.Chunk, len(put))
	for i, c := range put {
		chunks[i] = *c
	}
	return chunks
}

// chunks commits n new chunks of the largest size.
func (f *fixture) chunks(n int) []repo.Chunk {
	return f.commit(repo.WriterOptions{}, f.data(n, repo.MaxChunk))
}

// read checks the bytes of chunks, waits for the fills, and returns how many missed.
func (f *fixture) read(c *Cache, chunks []repo.Chunk) int {
	f.Helper()
	before := c.Stats().Misses
	for some := range slices.Chunk(chunks, 64) {
		plain, err := c.ReadChunks(f.Context(), some)
		require.NoError(f, err)
		for i := range some {
			require.Equal(f, some[i].Digest, repo.Sum(plain[i]))
		}
		f.settle(c)
	}
	return int(c.Stats().Misses - before)
}

func (f *fixture) settle(c *Cache) {
	f.eventually(func() bool {
		c.filler.mu.Lock()
		defer c.filler.mu.Unlock()
		return len(c.filler.pending) == 0
	})
}

func (f *fixture) eventually(ok func() bool) {
	f.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(200 * time.Microsecond) {
		require.True(f, time.Now().Before(deadline), "the awaited state never came")
	}
}

func (f *fixture) glob(pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(f.dir, pattern))
	require.NoError(f, err)
	require.NotEmpty(f, paths, pattern)
	return paths
}

// usage is the larger of each file's length and its blocks, summed.
func (f *fixture) usage() (size int64) {
	_ = filepath.Walk(f.dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			size += max(info.Size(), info.Sys().(*syscall.Stat_t).Blocks*512)
		}
		return nil
	})
	return size
}

// addRaw offers contents that no repository holds, in their raw form.
func addRaw(c *Cache, data ...[]byte) (chunks []repo.Chunk) {
	for _, d := range data {
		chunk := repo.Chunk{Digest: repo.Sum(d), Size: uint32(len(d)), Stored: uint32(len(d))}
		c.Add(chunk, d, d)
		chunks = append(chunks, chunk)
	}
	return chunks
}

func flipped(data []byte, at int) []byte {
	data = bytes.Clone(data)
	data[at] ^= 1
	return data
}
