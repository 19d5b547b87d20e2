package cache

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/repo"
)

func TestTiers(t *testing.T) {
	f := newFixture(t)
	chunks := f.chunks(8)
	c := f.open(0)
	f.store.gets.Store(0)
	require.Equal(t, 8, f.read(c, chunks))
	require.EqualValues(t, 1, f.store.gets.Load(), "neighbouring misses make one read")
	require.Zero(t, f.read(c, chunks))
	require.EqualValues(t, 8, c.Stats().MemoryHits)
	require.NoError(t, c.Close())

	c = f.open(0)
	require.Zero(t, f.read(c, chunks))
	require.Zero(t, f.read(c, chunks))
	s := c.Stats()
	require.Equal(t, []int64{8, 8, 0}, []int64{s.DiskHits, s.MemoryHits, s.Rebuilds})
	require.NoError(t, s.DiskError)
	require.EqualValues(t, 1, f.store.gets.Load())
}

func TestSameChunkInAnotherPackHits(t *testing.T) {
	f := newFixture(t)
	data := f.data(4, 4096)
	first, second := f.commit(repo.WriterOptions{}, data), f.commit(repo.WriterOptions{}, data)
	require.NotEqual(t, first[0].Pack, second[0].Pack)
	c := f.open(noMemory)
	require.Equal(t, 4, f.read(c, append(first, first...)), "a repeated chunk is fetched once")
	second[3].Stored++ // as if the other pack had compressed it differently
	require.Zero(t, f.read(c, second))
}

func TestWrongSizeIsNoHit(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(1), f.open(0)
	f.read(c, chunks)
	chunks[0].Size--
	_, err := c.ReadChunks(t.Context(), chunks)
	require.ErrorIs(t, err, repo.ErrCorrupt)
	require.Zero(t, c.Stats().Damaged)
}

func TestHotReadAllocatesNothing(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(1), f.open(0)
	f.read(c, chunks)
	require.Zero(t, testing.AllocsPerRun(1000, func() { _, _ = c.ReadChunks(t.Context(), chunks) }))
	require.EqualValues(t, 1001, c.Stats().MemoryHits)
}

func TestMemoryKeepsWhatIsUsed(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(64), f.open(1<<20)
	for i := range chunks {
		f.read(c, chunks[i:i+1])
		f.read(c, chunks[:1])
		require.LessOrEqual(t, c.Stats().MemoryBytes, int64(1<<20))
	}
	require.Zero(t, c.Stats().DiskHits)
	f.read(c, chunks[1:2])
	require.EqualValues(t, 1, c.Stats().DiskHits)
}

func TestAddWritesThrough(t *testing.T) {
	for _, memory := range []int64{0, noMemory} {
		f := newFixture(t)
		c := f.open(memory)
		chunks := f.commit(repo.WriterOptions{Stored: func(chunk repo.Chunk, stored, plain []byte) {
			stored, plain = bytes.Clone(stored), bytes.Clone(plain)
			c.Add(chunk, stored, plain)
			clear(stored)
			clear(plain)
		}}, f.data(8, 4096))
		require.Zero(t, f.read(c, chunks))
		require.NoError(t, c.Close())
		require.Zero(t, f.read(f.open(memory), chunks))
	}
}

func TestAddKeepsOnlyVerifiedBytes(t *testing.T) {
	f := newFixture(t)
	data := f.data(1, 4096)
	chunks, c := f.commit(repo.WriterOptions{}, data), f.open(0)
	c.Add(chunks[0], flipped(data[0], 9), flipped(data[0], 9))
	f.settle(c)
	require.Equal(t, Stats{FailedFills: 1}, c.Stats())
	require.Equal(t, 1, f.read(c, chunks))
}

func TestErrorsAreNotCached(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(1), f.open(0)
	key := f.packKey(chunks[0])
	pack, err := os.ReadFile(filepath.Join(f.store.String(), key))
	require.NoError(t, err)
	require.NoError(t, f.store.Put(t.Context(), key, flipped(pack, int(chunks[0].Offset)+5)))
	_, err = c.ReadChunks(t.Context(), chunks)
	require.ErrorIs(t, err, repo.ErrCorrupt)
	// The reader hears of the failure just before the fetch ends.
	require.Eventually(t, func() bool { return c.Stats().Fetching == 0 }, time.Minute, time.Millisecond)
	require.Equal(t, Stats{Misses: 1}, c.Stats())
	require.NoError(t, f.store.Put(t.Context(), key, pack))
	require.Equal(t, 1, f.read(c, chunks))
}

func (f *fixture) packKey(c repo.Chunk) string {
	for o, err := range f.store.List(f.Context(), "", "") {
		require.NoError(f, err)
		if strings.Contains(o.Key, c.Pack.String()) {
			return o.Key
		}
	}
	require.Fail(f, "no such pack")
	return ""
}

// waitingContext reports when a reader starts to wait on it.
type waitingContext struct {
	context.Context
	waiting chan struct{}
}

func (c waitingContext) Done() <-chan struct{} {
	select {
	case c.waiting <- struct{}{}:
	default:
	}
	return c.Context.Done()
}

// wait starts a read, and returns once that is waiting for a fetch.
func wait(ctx context.Context, c *Cache, chunks ...repo.Chunk) *errgroup.Group {
	var g errgroup.Group
	w := waitingContext{ctx, make(chan struct{}, 1)}
	g.Go(func() error {
		plain, err := c.ReadChunks(w, chunks)
		if err == nil && repo.Sum(plain[0]) != chunks[0].Digest {
			return errors.New("wrong bytes")
		}
		return err
	})
	<-w.waiting
	return &g
}

// hold delays the store's reads until release is called.
func (f *fixture) hold() (release func()) {
	gate := make(chan struct{})
	f.store.gets.Store(0)
	f.store.before = func(ctx context.Context, _ string) error {
		select {
		case <-gate:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return func() { close(gate) }
}

func TestSharedFetchOutlivesItsStarter(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(1), f.open(noMemory)
	release := f.hold()
	ctx, cancel := context.WithCancel(t.Context())
	starter := wait(ctx, c, chunks...)
	var others []*errgroup.Group
	for range 16 {
		others = append(others, wait(t.Context(), c, chunks...))
	}
	cancel()
	require.ErrorIs(t, starter.Wait(), context.Canceled)
	release()
	for _, g := range others {
		require.NoError(t, g.Wait())
	}
	require.EqualValues(t, 1, f.store.gets.Load())
}

func TestAnotherCallersBadPackIsNotShared(t *testing.T) {
	f := newFixture(t)
	data := f.data(1, 4096)
	bad, good := f.commit(repo.WriterOptions{}, data), f.commit(repo.WriterOptions{}, data)
	require.NoError(t, f.store.Delete(t.Context(), f.packKey(bad[0])))
	c, release := f.open(0), f.hold()
	first, second := wait(t.Context(), c, bad...), wait(t.Context(), c, good...)
	release()
	require.ErrorContains(t, first.Wait(), bad[0].Pack.String())
	require.NoError(t, second.Wait())
}

func TestCloseEndsFetches(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(1), f.open(0)
	f.hold()
	reader := wait(t.Context(), c, chunks...)
	require.NoError(t, c.Close())
	require.ErrorIs(t, reader.Wait(), errClosed)
	_, err := c.ReadChunks(t.Context(), chunks)
	require.ErrorIs(t, err, errClosed)
	require.NoError(t, c.Close())
}

func TestStalledDiskDelaysNoRead(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(4), f.open(noMemory)
	f.read(c, chunks[:2])
	// A filler that never takes from its queue again.
	c.filler.stop()
	<-c.filler.stopped
	c.filler.ctx = t.Context()
	for range 2 {
		_, err := c.ReadChunks(t.Context(), chunks[2:])
		require.NoError(t, err)
	}
	require.EqualValues(t, 4, c.Stats().Misses, "queued chunks are served from the queue")
	addRaw(c, f.data(maxQueueBytes/repo.MaxChunk, repo.MaxChunk)...)
	require.Positive(t, c.Stats().FailedFills)
	require.LessOrEqual(t, c.filler.queued, maxQueueBytes)
	_, err := c.ReadChunks(t.Context(), chunks)
	require.NoError(t, err)
}

func TestOpenRefuses(t *testing.T) {
	f := newFixture(t)
	foreign := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(foreign, indexName), 0o700))
	f.open(0)
	for want, cfg := range map[string]Config{
		"no cache directory":    {Bytes: MinBytes},
		"minimum of 64 MiB":     {Dir: t.TempDir(), Bytes: MinBytes - 1},
		"negative":              {Dir: t.TempDir(), Bytes: MinBytes, MemoryBytes: -1},
		"not a cache directory": {Dir: foreign, Bytes: MinBytes},
		"in use":                {Dir: f.dir, Bytes: MinBytes},
	} {
		_, err := Open(cfg, f.repo)
		require.ErrorContains(t, err, want)
	}
	entries, err := os.ReadDir(foreign)
	require.NoError(t, err)
	require.Len(t, entries, 1)
	require.DirExists(t, filepath.Join(foreign, indexName))
}

func BenchmarkRead(b *testing.B) {
	for name, memory := range map[string]int64{"memory": 0, "disk": noMemory} {
		b.Run(name, func(b *testing.B) {
			f := newFixture(b)
			program, err := os.ReadFile("/proc/self/exe") // which compresses like a root file system
			require.NoError(b, err)
			chunks := f.commit(repo.WriterOptions{}, slices.Collect(slices.Chunk(program, repo.MaxChunk)))
			c := f.open(memory)
			f.read(c, chunks)
			f.settle(c)
			b.ReportAllocs()
			for i := 0; b.Loop(); i = (i + 1) % len(chunks) {
				if _, err := c.ReadChunks(b.Context(), chunks[i:i+1]); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
