package sandbox

import (
	"sync"

	"aenv/blockdev/blockd"
)

// holds counts who needs each capture: its committer, and the forks and snapshots that read it.
type holds struct {
	mu     sync.Mutex
	counts map[string]int
}

func (h *holds) add(capture string, delta int) (left int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if left = h.counts[capture] + delta; left == 0 {
		delete(h.counts, capture)
	} else {
		h.counts[capture] = left
	}
	return left
}

// hold keeps a source's capture, if it has one, until release is called. The capture is
// new, or in the record of a sandbox whose turn the caller has. The last release drops
// it, unless the node is stopping: the next start then decides.
func (m *Manager) hold(source blockd.Source) (release func()) {
	if source.Capture == "" {
		return func() {}
	}
	m.holds.add(source.Capture, 1)
	return func() {
		if m.holds.add(source.Capture, -1) == 0 && m.ctx.Err() == nil {
			m.opts.Host.Drop(source.Capture)
		}
	}
}
