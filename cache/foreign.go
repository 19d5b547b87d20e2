package cache

import "aenv/repo"

// Keep takes over up to repo.MaxChunk bytes that the repository does not hold,
// and returns their digest. They are evicted like any chunk.
func (c *Cache) Keep(data []byte) repo.Digest {
	chunk := repo.Chunk{Digest: repo.Sum(data), Size: uint32(len(data)), Stored: uint32(len(data))}
	c.remember(chunk.Digest, data)
	c.filler.add(fill{chunk: chunk, stored: data, verified: true})
	return chunk.Digest
}

// Find returns verified bytes that the caller must not change, or nil. It never
// asks the repository.
func (c *Cache) Find(digest repo.Digest, size int) []byte {
	chunk := repo.Chunk{Digest: digest, Size: uint32(size)}
	if e := c.memory.get(&chunk); e != nil {
		return e.plain[0]
	}
	_, data := c.filler.read(chunk)
	if data != nil {
		c.counts.diskHits.Add(1)
		c.remember(digest, data)
	}
	return data
}
