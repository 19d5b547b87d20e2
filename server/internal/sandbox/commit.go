package sandbox

import (
	"context"
	"errors"
	"slices"
	"time"

	"aenv/internal/crash"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/template"
)

// commitLater makes a paused sandbox durable, and then lets its capture go. A capture
// that is superseded first gets no upload of its own. The caller has the turn.
func (m *Manager) commitLater(s *sandbox, r Record) {
	wanted, supersede := context.WithCancel(s.ctx)
	patient, hurry := context.WithCancel(wanted)
	s.supersede, s.hurry = supersede, hurry
	release := m.hold(r.source())
	m.background(func() {
		defer supersede()
		if r.Idle {
			sleep(patient, idleCommitDelay)
		}
		// Waiting for the turn lets a resume that has begun end first.
		if sleep(wanted, m.opts.CommitDelay) && m.inTurn(wanted, s, func(*sandbox, view) error { return wanted.Err() }) == nil {
			m.retry(wanted, "commit", r.ID, func() error { return m.commit(s, r) })
		}
		s.turn <- struct{}{} // whoever has it may have read the record before the sandbox ended
		<-s.turn
		release()
	})
}

func (m *Manager) commit(s *sandbox, r Record) (err error) {
	defer func(began time.Time) {
		if s.now.Load().State == Paused {
			m.measure("commit", r.ID, began, &err)
		}
	}(time.Now())
	manifest, err := m.opts.Host.Commit(s.ctx, r.Capture)
	if errors.Is(err, repo.ErrNotFound) {
		return errors.Join(err, m.endIfCaptureLost(s, r.Capture))
	}
	if err != nil {
		return err
	}
	crash.At("commit.stored")
	if err := m.name(s, r, manifest); err != nil {
		return err
	}
	crash.At("commit.named")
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
	crash.At("commit.recorded")
	if now := s.now.Load(); now.Manifest == manifest {
		m.background(func() { m.opts.Host.Warm(m.ctx, now.source()) })
	}
	return m.records.sync(r.ID) // before the capture goes
}

// endIfCaptureLost ends a paused sandbox whose capture a new block server could not read.
func (m *Manager) endIfCaptureLost(s *sandbox, capture string) error {
	return m.inTurn(s.ctx, s, func(s *sandbox, v view) error {
		status, err := m.opts.Host.Blocks.Status(s.ctx)
		if err == nil && v.Capture == capture && !slices.Contains(status.Captures, capture) {
			m.end(s, api.Ending{Reason: api.StorageFailure, Message: captureDamaged, Infrastructure: true})
		}
		return err
	})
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
