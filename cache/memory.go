package cache

import (
	"container/list"
	"sync"
	"sync/atomic"

	"aenv/repo"
)

const (
	maxShards     = 64
	minShardBytes = 4 << 20
	entryOverhead = 256 // the entry, its list element and its map slot
)

// memory holds verified plain chunks. It evicts by second chance, so that a hit
// needs only a shared lock.
type memory struct {
	shards []shard
}

type shard struct {
	mu          sync.RWMutex
	hits        atomic.Int64
	entries     map[repo.Digest]*entry
	order       list.List // of *entry, next victim first
	size, limit int64
}

type entry struct {
	digest repo.Digest
	plain  [1][]byte // an array, so that a one-chunk result needs no allocation
	used   atomic.Uint32
	aged   bool // age has seen it; guarded by its shard's mu
}

// A hit sets both bits of entry.used, and each tier's eviction clears its own.
const (
	usedForMemory = 1 << iota
	usedForDisk
)

func (e *entry) cost() int64 { return int64(cap(e.plain[0])) + entryOverhead }

func newMemory(limit int64) *memory {
	n := min(max(limit/minShardBytes, 1), maxShards)
	m := &memory{shards: make([]shard, n)}
	for i := range m.shards {
		m.shards[i].entries = map[repo.Digest]*entry{}
		m.shards[i].limit = limit / n
	}
	return m
}

func (m *memory) shard(d *repo.Digest) *shard {
	return &m.shards[(uint32(d[0])<<8|uint32(d[1]))%uint32(len(m.shards))]
}

func (s *shard) find(d *repo.Digest) *entry {
	s.mu.RLock()
	e := s.entries[*d]
	s.mu.RUnlock()
	return e
}

func (m *memory) get(c *repo.Chunk) *entry {
	s := m.shard(&c.Digest)
	e := s.find(&c.Digest)
	if e == nil || len(e.plain[0]) != int(c.Size) {
		return nil
	}
	if e.used.Load() != usedForMemory|usedForDisk {
		e.used.Store(usedForMemory | usedForDisk)
	}
	s.hits.Add(1)
	return e
}

// has is no use of the chunk.
func (m *memory) has(d *repo.Digest) bool { return m.shard(d).find(d) != nil }

// takeUse reports whether a chunk was hit since the disk tier last asked.
func (m *memory) takeUse(d repo.Digest) bool {
	e := m.shard(&d).find(&d)
	return e != nil && e.used.And(usedForMemory)&usedForDisk != 0
}

// wants reports whether a chunk is absent and would displace nothing.
func (m *memory) wants(d repo.Digest, size int) bool {
	s := m.shard(&d)
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.entries[d] == nil && s.size+int64(size)+entryOverhead <= s.limit
}

// put takes plain over. It returns the chunks that it displaced and whose hits
// the disk tier has not taken.
func (m *memory) put(d repo.Digest, plain []byte) (used []repo.Digest) {
	e := &entry{digest: d, plain: [1][]byte{plain}}
	s := m.shard(&d)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entries[d] != nil || e.cost() > s.limit {
		return nil
	}
	for chances := s.order.Len(); s.size+e.cost() > s.limit; chances-- {
		front := s.order.Front()
		bits := front.Value.(*entry).used.And(usedForDisk)
		if bits&usedForMemory != 0 && chances > 0 {
			s.order.MoveToBack(front)
			continue
		}
		used = s.evict(front, bits, used)
	}
	s.entries[d] = e
	s.order.PushBack(e)
	s.size += e.cost()
	return used
}

// evict adds the entry's digest to used if its bits say that the disk tier has not taken its hits.
func (s *shard) evict(at *list.Element, bits uint32, used []repo.Digest) []repo.Digest {
	old := s.order.Remove(at).(*entry)
	delete(s.entries, old.digest)
	s.size -= old.cost()
	if bits&usedForDisk != 0 {
		used = append(used, old.digest)
	}
	return used
}

// age evicts the chunks that have been neither put nor hit since its last call, until keep
// bytes are left. It returns what put does.
func (m *memory) age(keep int64) (used []repo.Digest) {
	for i := range m.shards {
		s := &m.shards[i]
		s.mu.Lock()
		for at := s.order.Front(); at != nil && s.size > keep/int64(len(m.shards)); {
			e, next := at.Value.(*entry), at.Next()
			if bits := e.used.And(usedForDisk); bits&usedForMemory == 0 && e.aged {
				used = s.evict(at, bits, used)
			}
			e.aged, at = true, next
		}
		s.mu.Unlock()
	}
	return used
}

func (m *memory) stats() (hits, size int64) {
	for i := range m.shards {
		s := &m.shards[i]
		s.mu.RLock()
		hits, size = hits+s.hits.Load(), size+s.size
		s.mu.RUnlock()
	}
	return hits, size
}
