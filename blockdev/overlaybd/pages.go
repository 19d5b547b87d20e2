package overlaybd

import (
	"bytes"

	lru "github.com/hashicorp/golang-lru/v2"

	"aenv/repo"
)

const (
	// pageSize is the unit in which a blob is fetched and cached.
	pageSize = repo.MaxChunk
	// knownPages bounds the table from pages to their digests: 32 GiB of blobs.
	knownPages  = 1 << 19
	memoryPages = 64 << 20 / pageSize
)

// Cache holds bytes by their digest for as long as it likes. *cache.Cache is one.
type Cache interface {
	// Keep takes over up to repo.MaxChunk bytes.
	Keep(data []byte) repo.Digest
	// Find returns the bytes, which the caller must not change, or nil.
	Find(digest repo.Digest, size int) []byte
}

type pageKey struct {
	blob   repo.Digest
	number int64
}

// pageStore finds the pages of blobs in a cache that knows only their content.
type pageStore struct {
	cache   Cache
	digests *lru.Cache[pageKey, repo.Digest]
}

func newPageStore(cache Cache) *pageStore {
	if cache == nil {
		cache = memoryCache{newLRU[repo.Digest, []byte](memoryPages)}
	}
	return &pageStore{cache, newLRU[pageKey, repo.Digest](knownPages)}
}

func (s *pageStore) put(key pageKey, data []byte) {
	s.digests.Add(key, s.cache.Keep(bytes.Clone(data)))
}

// get returns nil, and forgets the page, unless the cache still has it.
func (s *pageStore) get(key pageKey, size int) []byte {
	digest, ok := s.digests.Get(key)
	if !ok {
		return nil
	}
	data := s.cache.Find(digest, size)
	if data == nil {
		s.forget(key)
	}
	return data
}

func (s *pageStore) knows(key pageKey) bool { return s.digests.Contains(key) }
func (s *pageStore) forget(key pageKey)     { s.digests.Remove(key) }

type memoryCache struct {
	pages *lru.Cache[repo.Digest, []byte]
}

func (c memoryCache) Keep(data []byte) repo.Digest {
	digest := repo.Sum(data)
	c.pages.Add(digest, data)
	return digest
}

func (c memoryCache) Find(digest repo.Digest, _ int) []byte {
	data, _ := c.pages.Get(digest)
	return data
}
