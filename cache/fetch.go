package cache

import (
	"bytes"
	"context"
	"time"

	"aenv/repo"
)

// fetchTimeout ends a fetch that hangs, since no caller's context can.
const fetchTimeout = 5 * time.Minute

type flightKey struct {
	digest repo.Digest
	size   uint32
}

func keyOf(c repo.Chunk) flightKey { return flightKey{c.Digest, c.Size} }

// flight is the fetch of one chunk, shared by all who miss it meanwhile.
type flight struct {
	chunk repo.Chunk
	batch *batch
	// remote says that a peer is asked first.
	remote bool
	done   chan struct{}
	// One of these is set, unless the batch failed.
	plain, unverified []byte
}

// batch is the chunks that are fetched together.
type batch struct {
	flights []*flight
	lazy    bool // its chunks are decoded only when they are read
	err     error
	done    chan struct{}
}

func newBatch() *batch { return &batch{done: make(chan struct{})} }

func (b *batch) ended() bool {
	select {
	case <-b.done:
		return true
	default:
		return false
	}
}

// fetch fills plain at the missing positions.
func (c *Cache) fetch(ctx context.Context, chunks []repo.Chunk, missing []int, plain [][]byte) error {
	for share := true; len(missing) > 0; share = false {
		flights, own, err := c.launch(chunks, missing, plain, share, ctx.Value(forPeerKey{}) != nil)
		if err != nil {
			return err
		}
		missing = nil
		for i, f := range flights {
			if f == nil {
				continue
			}
			select {
			case <-f.done:
			case <-ctx.Done():
				return ctx.Err()
			}
			if f.unverified != nil {
				if plain[i] = decode(f.chunk, f.unverified); plain[i] != nil {
					c.remember(f.chunk.Digest, plain[i])
				} else {
					missing = append(missing, i) // a fetch of its own names the damage
				}
				continue
			}
			if plain[i] = f.plain; f.plain != nil {
				continue
			}
			if f.batch == own || len(f.batch.flights) == 1 && f.chunk == chunks[i] {
				return f.batch.err
			}
			// Another caller's fetch failed, perhaps over a chunk or a pack that this one does not need.
			missing = append(missing, i)
		}
	}
	return nil
}

// launch returns a flight for each missing position that has not arrived since,
// and the batch that it started for those that nobody else is fetching.
func (c *Cache) launch(chunks []repo.Chunk, missing []int, plain [][]byte, share, forPeer bool) ([]*flight, *batch, error) {
	flights, own := make([]*flight, len(chunks)), newBatch()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return nil, nil, errClosed
	}
	for _, i := range missing {
		if f := c.flights[keyOf(chunks[i])]; f != nil && (share && (!forPeer || !f.remote) || f.batch == own) {
			flights[i] = f
		} else if e := c.memory.get(&chunks[i]); e != nil {
			plain[i] = e.plain[0]
		} else {
			flights[i] = c.board(own, chunks[i], forPeer)
		}
	}
	if len(own.flights) > 0 {
		c.counts.misses.Add(int64(len(own.flights)))
		c.urgent++
		c.fetches.Go(func() { c.run(own, &c.urgent) })
	}
	return flights, own, nil
}

// board adds a chunk to a batch that has not started. It needs c.mu.
func (c *Cache) board(b *batch, chunk repo.Chunk, forPeer bool) *flight {
	f := &flight{chunk: chunk, batch: b, done: make(chan struct{})}
	if n := len(b.flights); n > 0 && b.flights[n-1].chunk.Pack == chunk.Pack {
		f.remote = b.flights[n-1].remote
	} else {
		f.remote = c.peers != nil && !forPeer && c.peers.Remote(chunk.Pack)
	}
	c.flights[keyOf(chunk)], b.flights = f, append(b.flights, f)
	return f
}

// run fetches a batch, and takes it off its count.
func (c *Cache) run(b *batch, count *int) {
	ctx, cancel := context.WithTimeout(c.ctx, fetchTimeout)
	defer cancel()
	err := c.fetchShared(ctx, b)
	if c.ctx.Err() != nil {
		err = errClosed
	}
	b.err = err
	for _, f := range b.flights {
		if f.plain == nil && f.unverified == nil {
			c.land(f)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.leave(count)
	close(b.done)
}

// fetchStored lands flights from the repository.
func (c *Cache) fetchStored(ctx context.Context, flights []*flight, lazy bool) error {
	if lazy {
		return c.repo.FetchUnverified(ctx, chunksOf(flights), func(i int, stored []byte) { c.stock(flights[i], stored) })
	}
	return c.repo.FetchChunks(ctx, chunksOf(flights), func(i int, stored, plain []byte) { c.keep(flights[i], stored, plain) })
}

func chunksOf(flights []*flight) []repo.Chunk {
	chunks := make([]repo.Chunk, len(flights))
	for i, f := range flights {
		chunks[i] = f.chunk
	}
	return chunks
}

// keep lands a verified chunk in both tiers.
func (c *Cache) keep(f *flight, stored, plain []byte) {
	if len(stored) == len(plain) {
		stored = plain
	} else {
		stored = bytes.Clone(stored) // it is part of a much larger read
	}
	c.remember(f.chunk.Digest, plain)
	c.filler.add(fill{chunk: f.chunk, stored: stored, verified: true})
	f.plain = plain
	c.land(f)
}

// stock lands a chunk as it is in the disk's queue, or failing that in memory.
func (c *Cache) stock(f *flight, stored []byte) {
	if len(stored) == int(f.chunk.Size) {
		stored = bytes.Clone(stored) // it is its own plain form, and would keep a much larger read in memory
	}
	if !c.filler.addLater(fill{chunk: f.chunk, stored: stored}) {
		if plain := decode(f.chunk, stored); plain != nil {
			c.remember(f.chunk.Digest, plain)
		}
	}
	f.unverified = stored
	c.land(f)
}

func (c *Cache) land(f *flight) {
	key := keyOf(f.chunk)
	c.mu.Lock()
	if c.flights[key] == f {
		delete(c.flights, key)
	}
	c.mu.Unlock()
	close(f.done)
}
