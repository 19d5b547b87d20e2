package volumefs

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"

	"aenv/repo"
)

// cachedChunks bounds the cache to 64 MiB. The kernel's page cache lies above it.
const cachedChunks = 64 << 20 / repo.MaxChunk

// chunkCache keeps the chunks read last, so that small reads do not fetch one again.
type chunkCache struct {
	source repo.ChunkSource
	chunks *lru.Cache[repo.Digest, []byte]
}

func newChunkCache(source repo.ChunkSource) *chunkCache {
	chunks, _ := lru.New[repo.Digest, []byte](cachedChunks) // fails only for a size below 1
	return &chunkCache{source, chunks}
}

func (c *chunkCache) ReadChunks(ctx context.Context, chunks []repo.Chunk) ([][]byte, error) {
	out := make([][]byte, len(chunks))
	var missing []repo.Chunk
	var positions []int
	for i, chunk := range chunks {
		if out[i], _ = c.chunks.Get(chunk.Digest); out[i] == nil {
			missing, positions = append(missing, chunk), append(positions, i)
		}
	}
	if len(missing) == 0 {
		return out, nil
	}
	read, err := c.source.ReadChunks(ctx, missing)
	if err != nil {
		return nil, err
	}
	for n, i := range positions {
		out[i] = read[n]
		c.chunks.Add(chunks[i].Digest, read[n])
	}
	return out, nil
}
