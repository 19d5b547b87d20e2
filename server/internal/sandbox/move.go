package sandbox

import (
	"context"
	"encoding/json"
	"errors"

	"golang.org/x/sync/errgroup"

	"aenv/internal/cluster"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
)

// movers is how many sandboxes a drain moves at once.
const movers = 8

// Adopt takes over a sandbox that another node has offered at the given epoch. One that
// was running is resumed behind the answer, before any request reaches it.
func (m *Manager) Adopt(ctx context.Context, id string, epoch int) error {
	if err := m.enter(); err != nil {
		return err
	}
	defer m.work.Done()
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
	r.Epoch, r.Claimed, r.Confirmed = claim.Epoch+1, true, true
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
		m.recoverPaused(s, v, true)
	})
}

// Drain moves every sandbox to other nodes, with its processes. Those that cannot move stay as they were.
func (m *Manager) Drain(ctx context.Context, peers *cluster.Caller) api.Drain {
	all := m.all()
	failures := make([]error, len(all))
	var moves errgroup.Group
	moves.SetLimit(movers)
	for i, s := range all {
		moves.Go(func() error {
			failures[i] = m.move(ctx, s, peers)
			return nil
		})
	}
	_ = moves.Wait()
	out := api.Drain{Stayed: []api.Stayed{}}
	for i, err := range failures {
		if all[i].disowned.Load() {
			out.Moved++
		} else if err != nil && all[i].ctx.Err() == nil {
			out.Stayed = append(out.Stayed, api.Stayed{SandboxID: all[i].now.Load().ID, Message: err.Error()})
		}
	}
	return out
}

func (m *Manager) move(ctx context.Context, s *sandbox, peers *cluster.Caller) error {
	if _, err := peers.Place(ctx, cluster.Wish{Not: []string{m.opts.Cluster.ID}}); err != nil { // which spares it a pause
		return err
	}
	return m.inTurn(ctx, s, func(s *sandbox, v view) (err error) {
		s.replacing.Store(true)
		defer s.replacing.Store(false)
		for _, c := range v.Checkpoints {
			if c.Capture == "" {
				continue
			} else if c.Manifest, err = m.storeCheckpoint(ctx, s, c); err != nil {
				return err
			} else if err = m.recordCheckpoint(s, c); err != nil {
				return err
			}
		}
		if v = *s.now.Load(); v.State == Running {
			v.Idle, v.Parked = true, true
			if err := m.pause(s, v); err != nil {
				return err
			}
		}
		if err = m.handOver(ctx, s, peers); err != nil && s.ctx.Err() == nil && s.now.Load().Parked {
			_, failed := m.wake(s, *s.now.Load())
			return errors.Join(err, failed)
		}
		return err
	})
}

// handOver makes a paused sandbox durable, and has another node take it. The caller has the turn.
func (m *Manager) handOver(ctx context.Context, s *sandbox, peers *cluster.Caller) error {
	if r := s.now.Load().Record; r.Saved == nil || !r.Durable() {
		manifest, err := m.store(ctx, s, r)
		if err == nil {
			err = m.recordDurable(s, r, manifest)
		}
		if err != nil {
			return err
		}
		s.supersede()
	}
	r := s.now.Load().Record
	offer, err := offerOf(r)
	if err != nil {
		return err
	}
	if s.previous != nil {
		<-s.previous.Alive().Done()
	}
	if _, err := peers.Move(ctx, r.ID, cluster.Claim{Node: m.opts.Cluster.ID, Epoch: r.Epoch, Offer: offer}); err != nil {
		return err
	}
	m.disown(s)
	m.destroy(s)
	return nil
}
