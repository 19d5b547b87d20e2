package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/errgroup"

	"aenv/blockdev/blockd"
)

// Open takes over what an earlier process left: it adopts running sandboxes,
// resumes those that Close parked, and removes whatever nothing refers to.
func Open(ctx context.Context, opts Options) (*Manager, error) {
	m := &Manager{opts: opts, records: recordDir(opts.Dir), sandboxes: map[string]*sandbox{}}
	m.ended, _ = lru.New[string, *history](keptHistories) // fails only for a size below one
	records, err := m.records.load(opts.Log)
	if err != nil {
		return nil, err
	}
	status, err := opts.Host.Blocks.Status(ctx)
	if err != nil {
		return nil, err
	}
	var runs, captures []string
	for _, r := range records {
		if r.State == Running && slices.Contains(status.Runs, r.runName()) {
			runs = append(runs, r.runName())
		} else if r.Capture != "" {
			captures = append(captures, r.Capture)
		}
	}
	if err := opts.Host.Sweep(ctx, runs, captures); err != nil {
		return nil, fmt.Errorf("clear what the last run of the node left: %w", err)
	}
	m.ctx, m.cancel = context.WithCancel(context.WithoutCancel(ctx))
	all := make([]*sandbox, len(records))
	for i, r := range records {
		all[i] = m.newSandbox(r)
		m.sandboxes[r.ID] = all[i]
	}
	m.each(all, func(s *sandbox, v view) { m.recover(s, v, status) })
	return m, nil
}

// each calls do for many sandboxes, a few at a time, holding the turn of each.
func (m *Manager) each(all []*sandbox, do func(*sandbox, view)) {
	var group errgroup.Group
	group.SetLimit(2 * runtime.GOMAXPROCS(0))
	for _, s := range all {
		group.Go(func() error {
			s.turn <- struct{}{}
			defer func() { <-s.turn }()
			do(s, *s.now.Load())
			return nil
		})
	}
	_ = group.Wait()
}

func (m *Manager) recover(s *sandbox, v view, status blockd.Status) {
	var lost error
	switch {
	case v.State == deleted:
		m.forget(v.ID)
		s.cancel()
		m.unnameLater(s)
	case v.State == Running:
		if v.machine, lost = m.opts.Host.Adopt(s.ctx, v.runName(), v.Model, v.network()); lost == nil {
			m.show(s, v)
			m.watch(s, v.machine)
		}
	case !v.Durable() && !slices.Contains(status.Captures, v.Capture):
		lost = errors.New("its capture had not reached the disk when the host went down")
	default:
		m.recoverPaused(s, v)
	}
	if lost != nil {
		m.noteAt(slog.LevelError, s, "a sandbox did not survive the node's restart", "cause", lost)
		m.destroy(s)
	}
}

func (m *Manager) recoverPaused(s *sandbox, v view) {
	m.show(s, v)
	if !v.Durable() {
		m.commitLater(s, v.Record)
	}
	if left := time.Until(v.EndAt); v.Parked && left > 0 {
		if _, err := m.resume(s, v.Record, left); err != nil {
			m.noteAt(slog.LevelError, s, "cannot resume a sandbox, which stays paused", "error", err)
		}
	}
}

// Close waits for the transitions in progress and pauses every running sandbox,
// for the next Open to resume. It returns how many it could not pause; those
// run on, and need the block server.
func (m *Manager) Close() (running int) {
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.work.Wait()
	m.each(m.all(), func(s *sandbox, v view) {
		if v.State == Running {
			m.park(s, v)
		}
		m.setTimer(s, time.Time{})
		m.syncRecord(v.ID)
	})
	for _, s := range m.all() {
		if vm := s.now.Load().machine; vm != nil && vm.Alive().Err() == nil {
			running++
		}
	}
	return running
}

// park pauses a sandbox so that, should the node stay down past its deadline, it
// meets the same end as if it had run.
func (m *Manager) park(s *sandbox, v view) {
	v.Parked, v.ExpiresAt = true, v.EndAt
	if v.AutoPause {
		v.ExpiresAt = after(v.EndAt, m.expiryRetention(v.Record))
	}
	if err := m.pause(s, v); err != nil {
		m.opts.Log.Error("cannot pause a sandbox before stopping", "sandbox", v.ID, "error", err)
	}
}
