package blockd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/blockdev/internal/fusefs"
	"aenv/blockdev/internal/stack"
	"aenv/blockdev/internal/workset"
	"aenv/cache"
	"aenv/repo"
)

const (
	// No two runs touch quite the same pages, so a working set's memory is fetched
	// in blocks, and a miss fetches a larger one.
	setBlock  = 256 << 10
	missBlock = 1 << 20
	// earlyIndex is how much of memory has its index fetched beside the working set.
	earlyIndex = 4 << 30

	// Preloading joins ranges over gaps that cost less to copy than to skip.
	preloadGap     = 8 << 10
	preloadPiece   = 128 << 10
	preloadWorkers = 4
	// The VMM waits for preloading, which these bound.
	maxPreload     = 64 << 20
	preloadTimeout = 10 * time.Second
	fetchWait      = time.Second
	// probeTimeout matters only if the store fails just as a source is opened.
	probeTimeout = time.Second
)

// warmer acts on a source's working set. That is only a hint, so nothing that
// goes wrong here fails a run.
type warmer struct {
	cache   *cache.Cache
	volumes map[string]*stack.Stack

	ctx     context.Context
	cancel  context.CancelFunc
	working sync.WaitGroup

	mu      sync.Mutex
	armed   bool // a run has been opened since the last prefetch began
	running bool
	// fetched is closed once the latest prefetch has its first stage's memory.
	fetched chan struct{}
}

func newWarmer(c *cache.Cache, volumes map[string]*stack.Stack) *warmer {
	w := &warmer{cache: c, volumes: volumes, armed: true}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	return w
}

func (w *warmer) close() {
	w.mu.Lock()
	w.cancel()
	w.mu.Unlock()
	w.working.Wait()
}

// arm lets the next miss start a prefetch.
func (w *warmer) arm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.armed = true
}

// missed takes a miss as the sign of a cold source. A warm one costs no look-ups.
func (w *warmer) missed() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.armed || w.running || w.ctx.Err() != nil {
		return
	}
	fetched := make(chan struct{})
	w.armed, w.running, w.fetched = false, true, fetched
	w.working.Go(func() {
		firstDone := sync.OnceFunc(func() { close(fetched) })
		defer firstDone()
		if err := w.prefetch(w.ctx, firstDone); err != nil && w.ctx.Err() == nil {
			slog.Warn("cannot prefetch a working set", "error", err)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.running = false
	})
}

// awaitFirst starts the prefetch if need be, and waits a while for its first stage.
func (w *warmer) awaitFirst(ctx context.Context) {
	w.missed()
	w.mu.Lock()
	fetched := w.fetched
	w.mu.Unlock()
	select {
	case <-fetched:
	case <-time.After(fetchWait):
	case <-ctx.Done():
	}
}

// probe starts the prefetch at once if the working set itself is not on the node.
func (w *warmer) probe(ctx context.Context) {
	ctx, cancel := context.WithTimeout(cache.NoFetch(ctx), probeTimeout)
	defer cancel()
	if volume := w.volumes[repo.WorkingSetVolume]; volume != nil && errors.Is(volume.ReadAt(ctx, make([]byte, 1), 0), cache.ErrMiss) {
		w.missed()
	}
}

// set reads the working set, which is empty if the source has none.
func (w *warmer) set(ctx context.Context) (workset.Set, error) {
	volume := w.volumes[repo.WorkingSetVolume]
	if volume == nil {
		return workset.Set{}, nil
	}
	if volume.Size() > workset.MaxEncoded {
		return workset.Set{}, fmt.Errorf("it has %d bytes, and the limit is %d", volume.Size(), workset.MaxEncoded)
	}
	data := make([]byte, volume.Size())
	if err := volume.ReadAt(ctx, data, 0); err != nil {
		return workset.Set{}, err
	}
	return workset.Decode(data)
}

func (w *warmer) prefetch(ctx context.Context, firstDone func()) error {
	if w.volumes[repo.WorkingSetVolume] == nil {
		return nil
	}
	var all errgroup.Group
	if state := w.volumes[repo.StateVolume]; state != nil {
		all.Go(func() error { return state.Prefetch(ctx, w.cache, repo.Range{Length: stateRoom}) })
	}
	all.Go(func() error {
		_, err := w.volumes[repo.MemoryVolume].Chunks(ctx, repo.Range{Length: earlyIndex})
		return err
	})
	all.Go(func() error {
		set, err := w.set(ctx)
		if err != nil {
			return err
		}
		err = w.prefetchStage(ctx, set.First, w.cache.Stock, firstDone) // what is needed of it is decoded by Preload
		return errors.Join(err, w.prefetchStage(ctx, set.Later, w.cache.Prefetch, firstDone))
	})
	return all.Wait()
}

// prefetchStage calls memoryDone once it has the memory, which is needed before the disks.
func (w *warmer) prefetchStage(ctx context.Context, stage workset.Stage, fetch func(context.Context, []repo.Chunk) error, memoryDone func()) error {
	var all errgroup.Group
	for name, ranges := range stage {
		volume := w.volumes[name]
		if volume == nil {
			continue
		}
		if name == repo.MemoryVolume {
			ranges = faultedRanges(ranges, volume.Size())
		}
		all.Go(func() error {
			if name == repo.MemoryVolume {
				defer memoryDone()
			}
			chunks, err := volume.Chunks(ctx, ranges...)
			if err != nil {
				return err
			}
			return fetch(ctx, chunks)
		})
	}
	return all.Wait()
}

// faultedRanges returns what the kernel may read when a guest touches ranges.
func faultedRanges(ranges []repo.Range, size int64) []repo.Range {
	around := make([]repo.Range, len(ranges))
	for i, r := range ranges {
		start := max(0, r.Offset-fusefs.ReadAhead/2)
		around[i] = repo.Range{Offset: start, Length: r.End() + fusefs.ReadAhead/2 - start}
	}
	return workset.Widen(around, setBlock, 0, size)
}

// memoryFile is a source's memory, as a fusefs.Preloader.
type memoryFile struct {
	*stack.Ahead
	warmer   *warmer
	failures *failures
}

// Preload stores the pages that every run touches, as far as they are on the
// node or soon arrive. One copy of each costs less than the faults would, which each read far more.
func (m memoryFile) Preload(ctx context.Context, store func([]byte, int64) error) {
	ctx, cancel := context.WithTimeout(cache.NoFetch(ctx), preloadTimeout)
	defer cancel()
	load := func() error {
		set, err := m.warmer.set(ctx)
		if err != nil {
			return err
		}
		return m.copyOut(ctx, preloadPieces(set.First[repo.MemoryVolume], m.Size()), store)
	}
	err := load()
	if errors.Is(err, cache.ErrMiss) {
		m.warmer.awaitFirst(ctx)
		err = load()
	}
	if err != nil && !errors.Is(err, cache.ErrMiss) && !errors.Is(ctx.Err(), context.Canceled) {
		slog.Warn("cannot preload a working set", "error", err)
	}
}

func preloadPieces(ranges []repo.Range, size int64) (pieces []repo.Range) {
	var total int64
	for _, r := range workset.Widen(ranges, pageSize, preloadGap, size) {
		for off := r.Offset; off < r.End() && total < maxPreload; off += preloadPiece {
			piece := repo.Range{Offset: off, Length: min(preloadPiece, r.End()-off)}
			pieces, total = append(pieces, piece), total+piece.Length
		}
	}
	return pieces
}

func (m memoryFile) copyOut(ctx context.Context, pieces []repo.Range, store func([]byte, int64) error) error {
	all, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for range min(runtime.GOMAXPROCS(0), preloadWorkers, len(pieces)) {
		all.Go(func() error {
			buf := make([]byte, preloadPiece)
			for i := taken.Add(1) - 1; i < int64(len(pieces)) && ctx.Err() == nil; i = taken.Add(1) - 1 {
				p, off := buf[:pieces[i].Length], pieces[i].Offset
				if err := m.Stack.ReadAt(ctx, p, off); err != nil {
					return err
				}
				if err := store(p, off); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return all.Wait()
}
