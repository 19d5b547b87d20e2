package files

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"aenv/repo"
)

// keptChunks come to at most 64 MiB.
const keptChunks = 1024

// NewReader returns a reader for Open that keeps the latest chunks in memory, since
// a file system reads many small parts of each. It may be shared.
func NewReader(r *repo.Repo) *repo.Reader {
	kept, _ := lru.New[repo.Digest, []byte](keptChunks) // fails only for a size below 1
	return r.NewReader(&chunkCache{source: r, kept: kept})
}

type chunkCache struct {
	source   repo.ChunkSource
	kept     *lru.Cache[repo.Digest, []byte]
	fetching singleflight.Group
}

// ReadChunks keeps only what is read singly, as metadata is, so that a large file displaces nothing.
func (c *chunkCache) ReadChunks(ctx context.Context, chunks []repo.Chunk) ([][]byte, error) {
	if len(chunks) != 1 {
		return c.source.ReadChunks(ctx, chunks)
	}
	digest := chunks[0].Digest
	if plain, ok := c.kept.Get(digest); ok {
		return [][]byte{plain}, nil
	}
	select {
	case fetched := <-c.fetching.DoChan(string(digest[:]), func() (any, error) {
		plain, err := c.source.ReadChunks(context.WithoutCancel(ctx), chunks)
		if err == nil {
			c.kept.Add(digest, plain[0])
		}
		return plain, err
	}):
		return fetched.Val.([][]byte), fetched.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
