// Package observe gathers a node's facts once, for its page, its metrics and its log.
package observe

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/wait"
	"aenv/server/api"
	"aenv/server/internal/fault"
)

// bounds are those of the latency buckets, in seconds.
var bounds = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}

// statusTimeout bounds a question that the block server answers from memory.
const statusTimeout = 5 * time.Second

// Sources are what a Meter asks when it is asked.
type Sources struct {
	Sandboxes func() api.SandboxCounts
	Storage   func(context.Context) (blockd.Status, error)
}

// Meter counts operations and endings. Its methods may run concurrently.
type Meter struct {
	// Sources must be set before the first Overview.
	Sources
	survey *Survey
	log    *slog.Logger

	mu        sync.Mutex
	latencies map[string]*api.Latency
	endings   map[api.EndingCount]uint64
	history   []api.Moment
}

// NewMeter returns one that has counted nothing.
func NewMeter(survey *Survey, log *slog.Logger) *Meter {
	return &Meter{survey: survey, log: log, latencies: map[string]*api.Latency{}, endings: map[api.EndingCount]uint64{}}
}

// Operation counts and logs one, unless it failed for its client's own reasons.
func (m *Meter) Operation(name, sandboxID string, took time.Duration, err error) {
	for _, own := range []error{fault.ErrInvalid, fault.ErrNotFound, fault.ErrConflict, context.Canceled} {
		if errors.Is(err, own) {
			return
		}
	}
	attributes := []any{"operation", name, "sandbox", sandboxID, "seconds", took.Seconds()}
	if err != nil {
		attributes = append(attributes, "error", err)
	}
	m.log.Info("operation", attributes...)

	m.mu.Lock()
	defer m.mu.Unlock()
	l := latencyOf(m.latencies, name)
	if err != nil {
		l.Failures++
		return
	}
	l.Count, l.Seconds = l.Count+1, l.Seconds+took.Seconds()
	if at, _ := slices.BinarySearch(bounds, took.Seconds()); at < len(bounds) {
		l.Buckets[at].Count++
	}
}

// Ending counts one.
func (m *Meter) Ending(e api.Ending) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.endings[api.EndingCount{Reason: e.Reason, Infrastructure: e.Infrastructure}]++
}

// Overview returns the present facts, and has the repository measured again if that is due.
func (m *Meter) Overview(ctx context.Context) api.Overview {
	m.survey.ask()
	return m.Glance(ctx)
}

// Glance is Overview without that.
func (m *Meter) Glance(ctx context.Context) api.Overview {
	o := api.Overview{Sandboxes: m.Sandboxes(), Repository: m.survey.latest.Load()}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	if status, err := m.Storage(ctx); err == nil {
		c := status.Cache
		o.Storage = &api.StorageFacts{
			MemoryHits: c.MemoryHits, DiskHits: c.DiskHits, Misses: c.Misses, Prefetched: c.Prefetched,
			FromPeers: c.FromPeers, CacheBytes: c.DiskBytes, StagingBytes: status.StagingBytes,
		}
		o.Storage.HitRate = hitRate(o.Storage)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	o.Latencies, o.Endings = list(m.latencies, m.endings)
	return o
}

// Report logs what operations and endings do not, each interval in which it has changed.
func (m *Meter) Report(ctx context.Context, interval time.Duration) {
	var told api.Overview
	told.Storage = new(api.StorageFacts)
	for wait.For(ctx, interval) {
		o := m.Glance(ctx)
		if o.Storage == nil || o.Sandboxes == told.Sandboxes && *o.Storage == *told.Storage {
			continue
		}
		n, s := o.Sandboxes, o.Storage
		m.log.Info("status", "starting", n.Starting, "running", n.Running, "idle", n.Idle, "paused", n.Paused,
			"memoryHits", s.MemoryHits, "diskHits", s.DiskHits, "misses", s.Misses, "prefetched", s.Prefetched, "fromPeers", s.FromPeers, "hitRate", s.HitRate,
			"cacheBytes", s.CacheBytes, "stagingBytes", s.StagingBytes)
		told = o
	}
}
