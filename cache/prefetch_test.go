package cache

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/repo"
)

// scattered commits n chunks that each take a request, in the order in which
// Prefetch comes to them.
func (f *fixture) scattered(n int) (chunks []repo.Chunk) {
	for range n {
		chunks = append(chunks, f.commit(repo.WriterOptions{}, f.data(1, 100))...)
	}
	return slices.Concat(repo.Neighbours(chunks, aheadSpan)...)
}

// gates holds each read of a chunk's pack until its gate is closed or sent to.
func (f *fixture) gates(gates map[chan struct{}][]repo.Chunk) {
	f.store.gets.Store(0)
	f.store.before = func(ctx context.Context, key string) error {
		for gate, chunks := range gates {
			if slices.ContainsFunc(chunks, func(c repo.Chunk) bool { return strings.HasSuffix(key, c.Pack.String()) }) {
				select {
				case <-gate:
				case <-ctx.Done():
				}
			}
		}
		return ctx.Err()
	}
}

func (f *fixture) awaitGets(n int64) {
	f.Helper()
	f.eventually(func() bool { return f.store.gets.Load() >= n })
	require.Equal(f, n, f.store.gets.Load())
}

func prefetch(ctx context.Context, c *Cache, chunks []repo.Chunk) *errgroup.Group {
	var g errgroup.Group
	g.Go(func() error { return c.Prefetch(ctx, chunks) })
	return &g
}

func TestPrefetchMergesAndSkipsWhatIsThere(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(64), f.open(noMemory)
	_, err := c.ReadChunks(NoFetch(t.Context()), chunks[:1])
	require.ErrorIs(t, err, ErrMiss)
	require.Equal(t, 1, f.read(c, chunks[:1]))

	f.store.gets.Store(0)
	require.NoError(t, c.Prefetch(t.Context(), slices.Concat(chunks, chunks)))
	f.settle(c)
	require.NoError(t, c.Prefetch(t.Context(), chunks))
	require.EqualValues(t, 2, f.store.gets.Load(), "3.5 MiB in requests of 2 MiB")
	require.EqualValues(t, 63, c.Stats().Prefetched)
	_, err = c.ReadChunks(NoFetch(t.Context()), chunks)
	require.NoError(t, err)
}

func TestReadOvertakesTheQueueAndSharesWhatIsUnderWay(t *testing.T) {
	f := newFixture(t)
	chunks, c, gate := f.scattered(aheadRequests+2), f.open(0), make(chan struct{})
	f.gates(map[chan struct{}][]repo.Chunk{gate: chunks[:aheadRequests+1]})
	ahead := prefetch(t.Context(), c, chunks)
	f.awaitGets(aheadRequests)

	require.Equal(t, 1, f.read(c, chunks[aheadRequests+1:]), "it was only queued")
	sharer := wait(t.Context(), c, chunks[0])
	require.EqualValues(t, aheadRequests+1, f.store.gets.Load())
	close(gate)
	require.NoError(t, errors.Join(ahead.Wait(), sharer.Wait()))
	require.EqualValues(t, len(chunks), f.store.gets.Load(), "nothing is fetched twice")
}

func TestPrefetchYieldsToAFetchForARead(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.scattered(aheadRequests+1), f.open(0)
	readGate, gate := make(chan struct{}), make(chan struct{})
	f.gates(map[chan struct{}][]repo.Chunk{readGate: chunks[:1], gate: chunks[1:]})
	reader := wait(t.Context(), c, chunks[0])
	ahead := prefetch(t.Context(), c, chunks[1:])
	for i := range int64(4) {
		f.awaitGets(1 + aheadRequestsBusy + i)
		gate <- struct{}{}
	}
	close(readGate)
	f.awaitGets(1 + aheadRequests)
	close(gate)
	require.NoError(t, errors.Join(ahead.Wait(), reader.Wait()))
}

func TestPrefetchTakesAQuarterOfTheCache(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(400), f.open(0)
	require.NoError(t, c.Prefetch(t.Context(), chunks))
	f.settle(c)
	require.InDelta(t, MinBytes/4, c.Stats().DiskBytes, 1<<20)
	require.Zero(t, f.read(c, chunks[:200]))
}

func TestFailedPrefetchStopsAndLeavesReadsWhole(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.scattered(3), f.open(0)
	var down atomic.Bool
	f.store.before = func(context.Context, string) error {
		if down.Load() {
			return errors.New("down")
		}
		return nil
	}
	down.Store(true)
	require.ErrorContains(t, c.Prefetch(t.Context(), chunks), "down")
	f.eventually(func() bool { return c.Stats().Fetching == 0 })
	down.Store(false)
	require.Equal(t, 3, f.read(c, chunks))
}

func TestStockedChunksAreVerifiedWhenTheyAreReadOrWritten(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(8), f.open(0)
	key := f.packKey(chunks[0])
	pack, err := os.ReadFile(filepath.Join(f.store.String(), key))
	require.NoError(t, err)
	require.NoError(t, f.store.Put(t.Context(), key, flipped(pack, int(chunks[0].Offset)+5)))

	require.NoError(t, c.Stock(t.Context(), chunks))
	require.Zero(t, c.Stats().MemoryBytes)
	require.Zero(t, f.read(c, chunks[1:4]))
	_, err = c.ReadChunks(t.Context(), chunks[:1])
	require.ErrorContains(t, err, key)

	require.NoError(t, c.Close())
	c = f.open(0)
	require.Zero(t, f.read(c, chunks[1:]))
	_, err = c.ReadChunks(NoFetch(t.Context()), chunks[:1])
	require.ErrorIs(t, err, ErrMiss)
	require.Zero(t, c.Stats().Damaged, "it never reached the disk")
}
