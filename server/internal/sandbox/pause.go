package sandbox

import (
	"context"
	"time"

	"aenv/repo"
	"aenv/server/internal/fault"
	"aenv/server/internal/template"
)

// Pause returns once the sandbox is sealed in staging and its VMM is gone. It
// becomes durable in the background. If the pause fails, the sandbox runs on.
// With healthy set, it fails unless the guest's daemon answers first.
func (m *Manager) Pause(ctx context.Context, id string, healthy bool) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		if v.State != Running {
			return fault.New(fault.ErrConflict, "sandbox %s is already paused", id)
		}
		if healthy {
			ctx, cancel := context.WithTimeout(s.ctx, m.opts.GuestTimeout)
			defer cancel()
			if err := v.machine.Health(ctx); err != nil {
				return fault.New(fault.ErrBusy, "the guest's daemon does not answer: %w", err)
			}
		}
		v.ExpiresAt = after(time.Now(), v.Retention)
		return m.pause(s, v)
	})
}

// after returns the end of a retention, which for zero is never.
func after(start time.Time, retention time.Duration) time.Time {
	if retention == 0 {
		return time.Time{}
	}
	return start.Add(retention).UTC()
}

func (m *Manager) pause(s *sandbox, v view) error {
	r := v.Record
	err := v.machine.Suspend(false, func(capture string) error {
		r.State, r.Capture, r.Named = Paused, capture, true
		return m.update(s, view{Record: r})
	})
	if err != nil {
		return err
	}
	m.commitLater(s, r)
	m.background(func() { m.opts.Host.Warm(m.ctx, r.source()) })
	m.opts.Log.Info("paused", "sandbox", r.ID, "run", r.Run)
	return nil
}

// Connect makes sure that a sandbox runs for at least timeout from now, and
// reports whether it had to be resumed. A failed resume leaves it paused. With
// onlyPaused set, one that runs already is a conflict.
func (m *Manager) Connect(ctx context.Context, id string, timeout time.Duration, size template.Size, onlyPaused bool) (r Record, resumed bool, err error) {
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		if err := size.Fits(v.Model); err != nil {
			return err
		}
		if resumed = v.State == Paused; resumed {
			r, err = m.resume(s, v.Record, timeout)
			return err
		}
		if onlyPaused {
			return fault.New(fault.ErrConflict, "sandbox %s is already running", id)
		}
		if end := time.Now().Add(timeout).UTC(); end.After(v.EndAt) {
			v.EndAt = end
			err = m.update(s, v)
		}
		r = v.Record
		return err
	})
	return r, resumed, err
}

func (m *Manager) resume(s *sandbox, r Record, timeout time.Duration) (Record, error) {
	r, err := m.start(s, r, r.source(), nil, timeout)
	if err == nil {
		s.supersede()
	}
	return r, err
}

// commitLater makes a paused sandbox durable, and then drops its capture. A
// capture that is superseded first is dropped without an upload of its own. When
// the node stops, a capture that is still needed stays for the next start.
func (m *Manager) commitLater(s *sandbox, r Record) {
	wanted, supersede := context.WithCancel(s.ctx)
	s.supersede = supersede
	m.background(func() {
		defer supersede()
		// Waiting for the turn lets a resume that has begun end first.
		if sleep(wanted, m.opts.CommitDelay) && m.inTurn(wanted, s, func(*sandbox, view) error { return wanted.Err() }) == nil {
			m.retry(wanted, "commit", r.ID, func() error { return m.commit(s, r) })
		}
		s.turn <- struct{}{} // a fork or a snapshot may be reading the capture
		<-s.turn
		if m.ctx.Err() == nil {
			m.opts.Host.Drop(r.Capture)
		}
	})
}

func (m *Manager) commit(s *sandbox, r Record) error {
	manifest, err := m.opts.Host.Commit(s.ctx, r.Capture)
	if err != nil {
		return err
	}
	if err := m.name(s, r, manifest); err != nil {
		return err
	}
	err = m.inTurn(s.ctx, s, func(s *sandbox, v view) error {
		if v.Capture != r.Capture {
			return nil
		}
		v.Capture, v.Manifest = "", manifest
		return m.update(s, v)
	})
	if err != nil {
		return err
	}
	if now := s.now.Load(); now.Manifest == manifest {
		m.background(func() { m.opts.Host.Warm(m.ctx, now.source()) })
	}
	return m.records.sync(r.ID) // before the capture goes
}

// name points the sandbox's name at manifest, unless it has moved on or is gone.
func (m *Manager) name(s *sandbox, r Record, manifest repo.Digest) error {
	s.naming.Lock()
	defer s.naming.Unlock()
	if s.now.Load().Capture != r.Capture {
		return nil
	}
	_, err := m.opts.Repo.SetName(m.ctx, repo.Ref{Name: template.PausedDir + r.ID, Manifest: manifest})
	return err
}

// retry calls do until it succeeds or ctx ends, waiting longer each time.
func (m *Manager) retry(ctx context.Context, what, id string, do func() error) {
	for wait := time.Second; ; wait = min(2*wait, time.Minute) {
		err := do()
		if err == nil || ctx.Err() != nil {
			return
		}
		m.opts.Log.Warn(what+" failed, and will be tried again", "sandbox", id, "in", wait, "error", err)
		if !sleep(ctx, wait) {
			return
		}
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
