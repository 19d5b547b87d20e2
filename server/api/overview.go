package api

import "time"

// Overview is what the operator's page shows. Counts are since the node started.
type Overview struct {
	Sandboxes SandboxCounts `json:"sandboxes"`
	Endings   []EndingCount `json:"endings"`
	Latencies []Latency     `json:"latencies"`
	// Storage is absent while the block server does not answer.
	Storage *StorageFacts `json:"storage,omitempty"`
	// Repository is absent until it has been measured once.
	Repository *RepositoryFacts `json:"repository,omitempty"`
}

// SandboxCounts are by state.
type SandboxCounts struct {
	Starting int `json:"starting"`
	Running  int `json:"running"`
	Idle     int `json:"idle"`
	Paused   int `json:"paused"`
}

// EndingCount counts the sandboxes that ended in one way.
type EndingCount struct {
	Reason         string `json:"reason"`
	Infrastructure bool   `json:"infrastructure"`
	Count          uint64 `json:"count"`
}

// Latency is a histogram of the successes of one operation.
type Latency struct {
	Operation string  `json:"operation"`
	Count     uint64  `json:"count"`
	Seconds   float64 `json:"seconds"` // of all together
	Failures  uint64  `json:"failures"`
	// Buckets leave out those that took longer than the last allows.
	Buckets []Bucket `json:"buckets"`
}

// Bucket counts what took at most so long, and longer than the bucket before allows.
type Bucket struct {
	UpToSeconds float64 `json:"upToSeconds"`
	Count       uint64  `json:"count"`
}

// StorageFacts count the chunks that were read, by where they came from, and give present sizes.
type StorageFacts struct {
	MemoryHits int64 `json:"memoryHits"`
	DiskHits   int64 `json:"diskHits"`
	Misses     int64 `json:"misses"`
	Prefetched int64 `json:"prefetched"`
	// FromPeers of the missed and prefetched ones came from other nodes.
	FromPeers int64 `json:"fromPeers"`
	// HitRate is the share of reads that did not wait for the repository; 1 if there were none.
	HitRate      float64 `json:"hitRate"`
	CacheBytes   int64   `json:"cacheBytes"`
	StagingBytes int64   `json:"stagingBytes"`
}

// RepositoryFacts compare the data of all names, each on its own, with what is stored.
type RepositoryFacts struct {
	MeasuredAt  time.Time `json:"measuredAt"`
	Names       int       `json:"names"`
	DataBytes   int64     `json:"dataBytes"`
	StoredBytes int64     `json:"storedBytes"`
	// UnneededBytes of those await the collector.
	UnneededBytes int64 `json:"unneededBytes"`
}
