package sandbox

import (
	"context"
	"encoding/json"
	"errors"

	"aenv/internal/cluster"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
)

// Adopt takes over a sandbox that another node has offered at the given epoch. One that
// was running is resumed behind the answer, before any request reaches it.
func (m *Manager) Adopt(ctx context.Context, id string, epoch int) error {
	if err := m.enter(); err != nil {
		return err
	}
	defer m.work.Done()
	m.adopting.Add(1)
	defer m.adopting.Add(-1)
	if m.draining.Load() {
		return errDraining
	}
	if err := m.Check(ctx, id); err != nil { // it may have been here before
		return fault.New(fault.ErrBusy, "%w", err)
	}
	var s *sandbox
	err := m.opts.Cluster.Change(ctx, id, func(now *cluster.Claim) (*cluster.Claim, error) {
		if now == nil || now.Offer == nil || now.Epoch != epoch || now.Node == m.opts.Cluster.ID {
			return nil, fault.New(fault.ErrConflict, "sandbox %.64q is not on offer any more", id)
		}
		r, err := m.adopted(now)
		if err == nil && s == nil {
			s, err = m.admit(r)
		} else if err == nil {
			err = m.records.save(r)
			s.now.Store(&view{Record: r})
		}
		if err != nil {
			return nil, err
		}
		offer, err := offerOf(r)
		return &cluster.Claim{Node: m.opts.Cluster.ID, Epoch: r.Epoch, Offer: offer}, err
	})
	if s != nil {
		m.finishAdoption(s, err)
	}
	if errors.Is(err, cluster.ErrHeld) {
		return fault.New(fault.ErrConflict, "sandbox %s is running: %w", id, err)
	} else if errors.Is(err, cluster.ErrUnavailable) {
		return fault.New(fault.ErrBusy, "%w", err)
	}
	return err
}

// adopted returns the record of an offer, as this node's.
func (m *Manager) adopted(claim *cluster.Claim) (r Record, err error) {
	if err := json.Unmarshal(claim.Offer.Record, &r); err != nil || r.Version != recordVersion || r.Saved == nil {
		return r, fault.New(machine.ErrIncompatible, "this node cannot read the sandbox's record")
	}
	if !r.DiskOnly {
		if err := m.opts.Host.CanRestore(r.Model); err != nil {
			return r, err
		}
	}
	if r.Saved.Behind {
		r.recoverFrom(claim.Node)
	}
	r.Epoch, r.Claimed = claim.Epoch+1, true
	return r, nil
}

// admit records a sandbox before its claim is written, and returns it with its turn held.
func (m *Manager) admit(r Record) (*sandbox, error) {
	s := m.newSandbox(r)
	s.adopting.Store(true)
	s.turn <- struct{}{}
	m.mu.Lock()
	_, known := m.sandboxes[r.ID]
	if !known {
		m.sandboxes[r.ID] = s
	}
	m.mu.Unlock()
	if known {
		s.cancel()
		return nil, fault.New(fault.ErrConflict, "sandbox %s is on this node already", r.ID)
	}
	m.endings.remove(r.ID)
	return s, errors.Join(m.records.save(r), m.records.sync(r.ID))
}

// finishAdoption gives the turn back. If etcd's answer was lost, the sandbox stays
// as one that may have been taken: it cannot run without asking.
func (m *Manager) finishAdoption(s *sandbox, err error) {
	s.adopting.Store(false)
	v := *s.now.Load()
	if err != nil && !errors.Is(err, cluster.ErrUnavailable) {
		m.disown(s)
		m.destroy(s)
		<-s.turn
		return
	}
	if m.note(s, "moved here", "epoch", v.Epoch); v.Recovery != nil && v.Recovery.SavedAt.Equal(v.Saved.Time) {
		m.noteRecovery(s, v.Recovery)
	}
	m.work.Go(func() {
		defer func() { <-s.turn }()
		m.recoverPaused(s, v, err == nil)
	})
}
