package machine

import (
	"context"
	"time"

	"aenv/internal/wait"
	"aenv/repo"
	"aenv/runtime/guest"
)

const (
	// A guest is asked what it has deleted before a capture of so much, and every
	// discardEvery while it keeps writing to a disk that holds so much.
	discardBeforeCapture = 4 << 20
	discardWhileRunning  = 32 << 20
	discardEvery         = 10 * time.Second
	// A capture gives a guest this share of Host.Timeout to answer.
	discardShare = 60
)

// keepDiscarding returns when the machine has ended.
func (m *Machine) keepDiscarding() {
	for wait.For(m.alive, discardEvery) {
		m.discard(m.host.Timeout, discardWhileRunning, false)
	}
}

// discard drops from staging what the guest has written and deleted again. Neither
// VMM passes a guest's own discards on to these disks. A failure, like a guest whose
// daemon is too old, costs only that room.
func (m *Machine) discard(patience time.Duration, least int64, always bool) {
	if m.diskFull() { // the guest would have to write its journal
		return
	}
	ctx, cancel := context.WithTimeout(m.alive, patience)
	defer cancel()
	select { // a second mark would void the first
	case m.discarding <- struct{}{}:
		defer func() { <-m.discarding }()
	case <-ctx.Done():
		return
	}
	disks, _ := m.host.Blocks.MarkWrites(ctx, m.run, least, always)
	for _, disk := range disks {
		within := make([]guest.Range, len(disk.Ranges))
		for i, r := range disk.Ranges {
			within[i] = guest.Range(r)
		}
		free, err := m.guest.FreeSpace(ctx, disk.Disk, within)
		if disk.Ranges = disk.Ranges[:0]; err == nil && len(free) > 0 {
			for _, r := range free {
				disk.Ranges = append(disk.Ranges, repo.Range(r))
			}
			err = m.host.Blocks.Discard(ctx, m.run, disk)
		}
		if err != nil {
			m.host.Log.Debug("cannot drop what a guest has deleted", "run", m.run, "error", err)
		}
	}
}
