package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"aenv/internal/crash"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// pauseRetry is how long a sandbox runs on after its pause on expiry has failed.
const pauseRetry = 10 * time.Second

// SetTimeout makes a running sandbox expire timeout from now, or with atLeast no sooner.
func (m *Manager) SetTimeout(ctx context.Context, id string, timeout time.Duration, atLeast bool) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		if v.Shown() != Running {
			return fault.New(fault.ErrConflict, "sandbox %s is paused: connect to it to resume it with a new timeout", id)
		}
		if !atLeast {
			v.EndAt = time.Time{}
		}
		_, err := m.extend(s, v, timeout)
		return err
	})
}

func (m *Manager) extend(s *sandbox, v view, timeout time.Duration) (Record, error) {
	end := time.Now().Add(timeout).UTC()
	if !end.After(v.EndAt) {
		return v.Record, nil
	}
	v.EndAt = end
	if v.Idle {
		return v.Record, m.amend(s, v)
	}
	return v.Record, m.update(s, v)
}

// SetRetention sets how long a sandbox is kept after a pause; zero is forever.
// For one that is paused already it counts from now.
func (m *Manager) SetRetention(ctx context.Context, id string, retention time.Duration) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		if v.Retention, v.KeepForever = retention, retention == 0; v.Shown() == Paused {
			v.ExpiresAt = after(time.Now(), retention)
		}
		return m.amend(s, v)
	})
}

func (m *Manager) setTimer(s *sandbox, at time.Time) {
	if s.timer != nil {
		s.timer.Stop()
	}
	if !at.IsZero() {
		s.timer = time.AfterFunc(time.Until(at), func() { _ = m.inTurn(s.ctx, s, m.expire) })
	}
}

// expire looks at the deadline again, now that nobody else can move it.
func (m *Manager) expire(s *sandbox, v view) error {
	switch at := v.deadline(); {
	case at.IsZero() || time.Now().Before(at):
		m.setTimer(s, at)
	case v.Shown() == Running && v.AutoPause:
		if err := m.pauseExpired(s, v); err != nil {
			m.noteAt(slog.LevelError, s, "cannot pause an expired sandbox, which runs on for now", "error", err)
			m.setTimer(s, time.Now().Add(pauseRetry))
		}
	case v.Shown() == Running:
		m.end(s, api.Ending{Reason: api.Expired, Message: "its timeout passed"})
	default:
		m.end(s, api.Ending{Reason: api.Expired, Message: "it was paused for longer than its retention"})
	}
	return nil
}

func (m *Manager) pauseExpired(s *sandbox, v view) error {
	if v.AutoPauseDiskOnly {
		v, _ = m.wake(s, v) // a guest that does not flush keeps its memory, and with it its files
	}
	if v.ExpiresAt = after(time.Now(), m.expiryRetention(v.Record)); v.Idle {
		return m.settleIdle(s, v)
	}
	v.DiskOnly = v.AutoPauseDiskOnly && m.askGuest(s, v.machine.Flush) == nil
	return m.pause(s, v)
}

func (m *Manager) expiryRetention(r Record) time.Duration {
	if r.KeepForever {
		return 0
	}
	return cmp.Or(r.Retention, m.opts.AutoPauseRetention)
}

// watch samples a run, pauses it when it is idle, and ends a sandbox whose machine fails.
func (m *Manager) watch(s *sandbox, vm *machine.Machine) {
	m.background(func() { m.sampleWhileAlive(s, vm) })
	if after := s.now.Load().IdlePause; after > 0 {
		m.background(func() { m.pauseWhenIdle(s, vm, after) })
	}
	if m.opts.CheckpointInterval > 0 {
		m.background(func() { m.saveWhileAlive(s, vm) })
	}
	context.AfterFunc(vm.Alive(), func() {
		if vm.Err() != nil {
			m.settle(s)
		}
	})
}

// Delete ends a sandbox in any state, and wins over a transition in progress.
func (m *Manager) Delete(id string) error {
	if err := m.enter(); err != nil {
		return err
	}
	defer m.work.Done()
	s, err := m.find(id)
	if err != nil {
		return err
	}
	if r := s.now.Load().Record; r.Saved != nil { // no other node may bring it back
		s.releasing.Store(true)
		if err := m.release(m.ctx, r); errors.Is(err, errTaken) {
			return cmp.Or(m.Check(m.ctx, id), err)
		} else if err != nil {
			s.releasing.Store(false)
			m.offerAgain(s)
			return m.classify(s, err)
		}
	}
	if !m.conclude(s, api.Ending{Reason: api.Deleted, Message: "it was deleted"}) {
		return m.errGone(id)
	}
	crash.At("delete.concluded")
	if vm := s.now.Load().machine; vm != nil {
		vm.Stop() // which ends a capture that waits for it
	}
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	m.destroy(s)
	crash.At("delete.destroyed")
	return nil
}

// forget leaves a later copy that has come back from another node.
func (m *Manager) forget(s *sandbox) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if id := s.now.Load().ID; m.sandboxes[id] == s {
		s.history.dropSamples()
		m.ended.Add(id, s.history)
		delete(m.sandboxes, id)
	}
}

// destroy removes a sandbox whose turn the caller holds. Its committers
// drop its captures.
func (m *Manager) destroy(s *sandbox) {
	v := *s.now.Load()
	if v.State == deleted {
		return
	}
	m.forget(s)
	s.cancel()
	tombstone := v.tombstone()
	m.show(s, view{Record: tombstone})
	// The record stays as a tombstone until the names are gone. Where even that
	// cannot be written, a stray name is better than a sandbox that comes back.
	if !v.Named || m.unlessBack(v.ID, func() error { return m.records.save(tombstone) }) != nil {
		if err := m.removeTombstone(v.ID); err != nil {
			m.opts.Log.Error("cannot remove a record", "sandbox", v.ID, "error", err)
		}
	}
	if v.machine != nil {
		v.machine.Stop()
	}
	if v.Named {
		m.unnameLater(s)
	}
}

func (m *Manager) deleteName(name string) error {
	if err := m.opts.Repo.DeleteName(m.ctx, name); !errors.Is(err, repo.ErrNotFound) {
		return err
	}
	return nil
}

// deleteCheckpointNames removes those of a sandbox's that are unwanted.
func (m *Manager) deleteCheckpointNames(id string, unwanted func(checkpoint int) bool) error {
	dir := template.CheckpointDir + id + "/"
	for ref, err := range m.opts.Repo.Names(m.ctx, dir, "") {
		if number, _ := strconv.Atoi(strings.TrimPrefix(ref.Name, dir)); ref.Name != "" && unwanted(number) { // also a damaged one
			err = m.deleteName(ref.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// unlessBack changes the record of a forgotten sandbox, unless that has come back from another node.
func (m *Manager) unlessBack(id string, change func() error) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.sandboxes[id] != nil {
		return nil
	}
	return change()
}

func (m *Manager) removeTombstone(id string) error {
	return m.unlessBack(id, func() error { return m.records.remove(id) })
}

func (m *Manager) unnameLater(s *sandbox) {
	r := s.now.Load().Record
	id := r.ID
	m.background(func() {
		m.syncRecord(id)
		s.naming.Lock()
		defer s.naming.Unlock()
		crash.At("unname.begun")
		m.retry(m.ctx, "removing a name", id, func() error {
			if err := m.release(m.ctx, r); errors.Is(err, errTaken) { // its names are its new owner's
				m.endings.remove(id)
				return m.removeTombstone(id)
			} else if err != nil {
				return err
			}
			if err := cmp.Or(m.deleteCheckpointNames(id, func(int) bool { return true }), m.deleteName(template.PausedDir+id)); err != nil {
				return err
			}
			crash.At("unname.done")
			return m.removeTombstone(id)
		})
	})
}
