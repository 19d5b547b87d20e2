package cache

import (
	"context"
	"errors"

	"aenv/repo"
)

const (
	// Prefetching has this many requests in flight on the whole node, and starts
	// none beyond the smaller number while a read has one of its own.
	aheadRequests     = 32
	aheadRequestsBusy = 8
	// aheadSpan bounds one request, which a read may have to wait for.
	aheadSpan = 2 << 20
	// maxAheadBytes bounds one Prefetch, as does a quarter of the cache.
	maxAheadBytes = 512 << 20
)

// ErrMiss is what a read under NoFetch gives in place of waiting for the repository.
var ErrMiss = errors.New("not in the cache")

type noFetchKey struct{}

// NoFetch returns a context under which reads use only what is on the node.
func NoFetch(ctx context.Context) context.Context {
	return context.WithValue(ctx, noFetchKey{}, true)
}

// Prefetch fetches the chunks that are absent, behind all reads, and returns when
// its requests have ended. It takes as many from the front as fit a quarter of the
// cache. A chunk that awaits its turn is not claimed, so a read fetches it at once.
func (c *Cache) Prefetch(ctx context.Context, chunks []repo.Chunk) error {
	return c.prefetch(ctx, chunks, false)
}

// Stock is Prefetch for chunks of which many may never be read. It spends no time
// on them before they are, or else go to disk, so it does not report damage.
func (c *Cache) Stock(ctx context.Context, chunks []repo.Chunk) error {
	return c.prefetch(ctx, chunks, true)
}

func (c *Cache) prefetch(ctx context.Context, chunks []repo.Chunk, lazy bool) error {
	var started []*batch
	for _, group := range repo.Neighbours(c.absent(chunks), aheadSpan) {
		if err := c.awaitTurn(ctx); err != nil {
			return err
		}
		started = append(started, c.launchAhead(c.absent(group), lazy))
		for ; len(started) > 0 && started[0].ended(); started = started[1:] {
			if err := started[0].err; err != nil {
				return err
			}
		}
	}
	for _, b := range started {
		select {
		case <-b.done:
		case <-ctx.Done():
			return ctx.Err()
		}
		if b.err != nil {
			return b.err
		}
	}
	return nil
}

// absent returns the chunks that neither tier holds, up to the bound of a Prefetch.
func (c *Cache) absent(chunks []repo.Chunk) (absent []repo.Chunk) {
	room := min(c.filler.limit/4, maxAheadBytes)
	for _, chunk := range chunks {
		if c.memory.has(&chunk.Digest) || c.filler.has(chunk.Digest) {
			continue
		}
		if room -= int64(chunk.Stored); room < 0 {
			break
		}
		absent = append(absent, chunk)
	}
	return absent
}

// awaitTurn counts one more prefetch request, once there is room for it.
func (c *Cache) awaitTurn(ctx context.Context) error {
	for ctx.Err() == nil {
		c.mu.Lock()
		free := c.ahead < aheadRequestsBusy || c.ahead < aheadRequests && c.urgent == 0
		if free {
			c.ahead++
		}
		changed := c.changed
		c.mu.Unlock()
		if free {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// leave counts a batch out. It needs c.mu.
func (c *Cache) leave(count *int) {
	*count--
	close(c.changed)
	c.changed = make(chan struct{})
}

// launchAhead uses a turn for the chunks that nobody is fetching.
func (c *Cache) launchAhead(chunks []repo.Chunk, lazy bool) *batch {
	b := newBatch()
	b.lazy = lazy
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		b.err, chunks = errClosed, nil
	}
	for _, chunk := range chunks {
		if c.flights[keyOf(chunk)] == nil && !c.memory.has(&chunk.Digest) {
			c.board(b, chunk, false)
		}
	}
	if len(b.flights) == 0 {
		c.leave(&c.ahead)
		close(b.done)
		return b
	}
	c.counts.prefetched.Add(int64(len(b.flights)))
	c.fetches.Go(func() { c.run(b, &c.ahead) })
	return b
}
