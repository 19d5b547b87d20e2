package sandbox

import (
	"context"
	"slices"
	"time"

	"aenv/runtime/guest"
	"aenv/server/api"
)

const (
	// freshSample is the age up to which a sample answers a request.
	freshSample = time.Second
	// sampleTimeout is how long a busy guest is waited for.
	sampleTimeout = 5 * time.Second
)

// Sample is what a guest reported at one moment. A guest can report anything.
type Sample struct {
	guest.Metrics
	Time time.Time
	Host api.Footprint
	// CPUUsed is the busy share of all CPUs since the sample before, or else
	// since the boot, from 0 to 1.
	CPUUsed float64
}

// sample adds a sample, unless the last is fresh or the guest does not answer.
func (h *history) sample(ctx context.Context, vm Machine) {
	if time.Since(h.latest().Time) < freshSample {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, sampleTimeout)
	defer cancel()
	host := vm.Footprint(ctx)
	metrics, err := vm.Metrics(ctx)
	if err != nil {
		return
	}
	busy, total := metrics.CPUBusy, metrics.CPUTotal
	if last := h.latest(); last.CPUTotal < total && last.CPUBusy <= busy { // else it has booted again
		busy, total = busy-last.CPUBusy, total-last.CPUTotal
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.samples = push(h.samples, Sample{metrics, time.Now().UTC(), host, max(0, min(1, float64(busy)/float64(max(1, total))))})
}

func (h *history) dropSamples() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.samples = nil
}

func (h *history) latest() Sample {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.samples) == 0 {
		return Sample{}
	}
	return h.samples[len(h.samples)-1]
}

// Samples returns a sandbox's latest samples, oldest first, ending with a fresh
// one if it runs. It never resumes the sandbox.
func (m *Manager) Samples(ctx context.Context, id string) ([]Sample, error) {
	s, err := m.find(id)
	if err != nil {
		return nil, err
	}
	h := s.history
	if vm := s.view().machine; vm != nil {
		h.sample(ctx, vm)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.samples), nil
}
