package observe

import (
	"context"
	"time"

	"aenv/internal/wait"
	"aenv/server/api"
	"aenv/server/internal/hostinfo"
)

// The history covers an hour.
const momentInterval, keptMoments = 10 * time.Second, 360

// KeepHistory notes moments until ctx ends, at the same times on every node.
func (m *Meter) KeepHistory(ctx context.Context) {
	var host hostinfo.Meter
	for at := time.Now().Truncate(momentInterval); ; at = time.Now().Truncate(momentInterval) {
		o := m.Glance(ctx)
		_, load, _ := host.Read() // what cannot be read shows as zero
		moment := api.Moment{Time: at.UTC(), Sandboxes: o.Sandboxes, BusyCPUs: float64(load.CPUPercent*load.CPUCount) / 100, MemoryUsedBytes: load.MemoryUsedBytes}
		if o.Storage != nil {
			moment.StagingBytes = o.Storage.StagingBytes
		}
		m.mu.Lock()
		if n := len(m.history); n == 0 || at.After(m.history[n-1].Time) {
			m.history = append(m.history[max(0, n+1-keptMoments):], moment)
		}
		if m.mu.Unlock(); !wait.For(ctx, time.Until(at.Add(momentInterval))) {
			return
		}
	}
}

// History returns the moments, oldest first.
func (m *Meter) History() []api.Moment {
	m.mu.Lock()
	defer m.mu.Unlock()
	return append([]api.Moment{}, m.history...)
}
