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
		if r.Idle && m.opts.Cluster != nil && m.opts.CheckpointInterval == 0 {
			<-patient.Done() // once it is on offer, it could not be woken without etcd
		} else if r.Idle {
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
	manifest, err := m.store(s.ctx, s, r)
	if errors.Is(err, repo.ErrNotFound) {
		return errors.Join(err, m.endIfCaptureLost(s, r.Capture))
	}
	if err == nil {
		err = m.inTurn(s.ctx, s, func(s *sandbox, _ view) error { return m.recordDurable(s, r, manifest) })
	}
	if err != nil {
		return err
	}
	crash.At("commit.recorded")
	if now := s.now.Load(); now.Manifest == manifest {
		m.background(func() { m.opts.Host.Warm(m.ctx, now.source()) })
	}
	return m.records.sync(r.ID) // before the capture goes
}

// store commits and names a paused sandbox. It needs no turn.
func (m *Manager) store(ctx context.Context, s *sandbox, r Record) (manifest repo.Digest, err error) {
	if manifest = r.Manifest; r.Capture != "" {
		if manifest, err = m.opts.Host.Commit(ctx, r.Capture); err != nil {
			return manifest, err
		}
	}
	crash.At("commit.stored")
	if err := m.name(s, r, manifest); err != nil {
		return manifest, err
	}
	crash.At("commit.named")
	return manifest, nil
}

// recordDurable does nothing if the sandbox has moved on from r. In a cluster it is durable
// only once other nodes can take it. The caller has the turn.
func (m *Manager) recordDurable(s *sandbox, r Record, manifest repo.Digest) error {
	v := *s.now.Load()
	if v.State != Paused || v.Capture != r.Capture {
		if m.opts.Cluster != nil && (v.Saved == nil || v.Saved.Manifest != manifest) {
			m.unsaveLater(r.ID, manifest)
		}
		return nil
	}
	if v.Capture, v.Manifest = "", manifest; m.opts.Cluster == nil {
		return m.update(s, v)
	}
	return m.save(s, v, Saved{Manifest: manifest, Model: v.Model, DiskOnly: v.DiskOnly, Time: time.Now().UTC()})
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
	name := template.PausedDir + r.ID
	if m.opts.Cluster != nil {
		name = savedName(r.ID, manifest)
	}
	_, err := m.opts.Repo.SetName(m.ctx, repo.Ref{Name: name, Manifest: manifest})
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
