package stack

import (
	"context"
	"errors"
	"sync"

	"aenv/cache"
	"aenv/repo"
)

const (
	// streams is how many sequential readers of one volume are told apart.
	streams = 8
	// A stream is read ahead of once it has covered minStream bytes, by growth
	// times what it has covered, up to maxWindow.
	minStream = 128 << 10
	growth    = 4
	maxWindow = 16 << 20
)

// Chunks reads the committed index of sorted ranges, as repo.Stack.Chunks does.
func (s *Stack) Chunks(ctx context.Context, ranges ...repo.Range) ([]repo.Chunk, error) {
	_, volume := s.view(nil)
	opened, err := s.open(ctx, volume)
	if err != nil {
		return nil, err
	}
	return opened.Chunks(ctx, ranges)
}

// Prefetch brings the committed data of sorted ranges into the cache.
func (s *Stack) Prefetch(ctx context.Context, c *cache.Cache, ranges ...repo.Range) error {
	chunks, err := s.Chunks(ctx, ranges...)
	if err != nil {
		return err
	}
	return c.Prefetch(ctx, chunks)
}

// Ahead is a Stack whose reads, once they miss the cache, have the data fetched
// that is likely to be read next. While they hit, it starts nothing.
type Ahead struct {
	*Stack
	cache  *cache.Cache
	around int64
	missed func()

	ctx     context.Context
	cancel  context.CancelFunc
	working sync.WaitGroup

	mu      sync.Mutex
	streams [streams]stream
	oldest  int
}

// stream is a run of reads that began with a miss.
type stream struct {
	next    int64 // where its reads have come to
	covered int64
	fetched int64 // where its read-ahead has come to
}

// NewAhead reads ahead of sequential reads. Each miss also calls missed, and
// fetches the aligned block of around bytes that it lies in, unless that is zero.
func NewAhead(s *Stack, c *cache.Cache, around int64, missed func()) *Ahead {
	a := &Ahead{Stack: s, cache: c, around: around, missed: missed}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	return a
}

// ReadAt is Stack.ReadAt.
func (a *Ahead) ReadAt(ctx context.Context, p []byte, off int64) error {
	err := a.Stack.ReadAt(cache.NoFetch(ctx), p, off)
	missed := errors.Is(err, cache.ErrMiss)
	a.observe(repo.Range{Offset: off, Length: int64(len(p))}, missed)
	if !missed {
		return err
	}
	a.missed()
	return a.Stack.ReadAt(ctx, p, off)
}

func (a *Ahead) observe(read repo.Range, missed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if missed && a.around > 0 {
		a.start(repo.Range{Offset: read.Offset - read.Offset%a.around, Length: a.around})
	}
	// Concurrent requests of one reader can arrive out of order.
	slack := 2 * read.Length
	for i := range a.streams {
		if s := &a.streams[i]; s.covered > 0 && read.Offset >= s.next-slack && read.Offset <= s.next+slack {
			a.advance(s, read)
			return
		}
	}
	if missed {
		a.streams[a.oldest] = stream{next: read.End(), covered: read.Length}
		a.oldest = (a.oldest + 1) % streams
	}
}

// advance tops a stream's window up when half is used, so that requests are large.
func (a *Ahead) advance(s *stream, read repo.Range) {
	s.covered += max(0, min(read.Length, read.End()-s.next))
	s.next = max(s.next, read.End())
	window := min(growth*s.covered, maxWindow)
	if from := max(s.fetched, s.next); s.covered >= minStream && from-s.next <= window/2 {
		s.fetched = s.next + window
		a.start(repo.Range{Offset: from, Length: s.fetched - from})
	}
}

// start needs a.mu.
func (a *Ahead) start(r repo.Range) {
	if a.ctx.Err() == nil {
		a.working.Go(func() { _ = a.Prefetch(a.ctx, a.cache, r) }) // a read that needs it reports the error
	}
}

// Close ends the reading ahead, and closes the Stack.
func (a *Ahead) Close() error {
	a.mu.Lock()
	a.cancel()
	a.mu.Unlock()
	a.working.Wait()
	return a.Stack.Close()
}
