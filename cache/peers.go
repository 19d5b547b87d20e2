package cache

import (
	"context"
	"slices"

	"aenv/repo"
)

// Peers are the caches of other nodes.
type Peers interface {
	// Remote reports whether a pack's chunks are to be asked of a peer.
	Remote(repo.PackID) bool
	// Fetch calls got at most once for each chunk, with verified bytes, and returns within a bounded time.
	Fetch(ctx context.Context, chunks []repo.Chunk, got func(i int, stored, plain []byte))
}

type forPeerKey struct{}

// ReadStored returns a stored form of each chunk for a peer. It asks the repository
// for what it misses and never another peer, so no two nodes wait for each other.
func (c *Cache) ReadStored(ctx context.Context, chunks []repo.Chunk) ([][]byte, error) {
	stored := make([][]byte, len(chunks))
	var missing []repo.Chunk
	for i, chunk := range chunks {
		if stored[i], _ = c.filler.read(chunk); stored[i] == nil {
			missing = append(missing, chunk)
		}
	}
	plain, err := c.ReadChunks(context.WithValue(ctx, forPeerKey{}, true), missing)
	if err != nil {
		return nil, err
	}
	for i, chunk := range chunks {
		if stored[i] != nil {
			continue
		} else if stored[i] = c.filler.queuedForm(chunk); stored[i] == nil {
			stored[i] = plain[0] // which is a stored form too
		}
		plain = plain[1:]
	}
	return stored, nil
}

// fetchShared lands a batch's flights from peers and from the repository side by side.
func (c *Cache) fetchShared(ctx context.Context, b *batch) error {
	remote := slices.DeleteFunc(slices.Clone(b.flights), func(f *flight) bool { return !f.remote })
	if len(remote) == 0 {
		return c.fetchStored(ctx, b.flights, b.lazy)
	}
	own := make(chan error, 1)
	go func() {
		own <- c.fetchStored(ctx, slices.DeleteFunc(slices.Clone(b.flights), func(f *flight) bool { return f.remote }), b.lazy)
	}()
	c.peers.Fetch(ctx, chunksOf(remote), func(i int, stored, plain []byte) {
		c.counts.fromPeers.Add(1)
		c.keep(remote[i], stored, plain)
	})
	err := c.fetchStored(ctx, slices.DeleteFunc(remote, func(f *flight) bool { return f.plain != nil }), b.lazy)
	if failed := <-own; failed != nil {
		return failed
	}
	return err
}
