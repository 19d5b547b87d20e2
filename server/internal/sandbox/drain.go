package sandbox

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/internal/cluster"
	"aenv/server/api"
	"aenv/server/internal/fault"
)

const (
	// movers is how many sandboxes a drain moves at once.
	movers = 8
	// leaveTime is how long a node that stops keeps offering its sandboxes.
	leaveTime = 2 * time.Minute
)

var errDraining = fault.New(fault.ErrFull, "the node is draining")

// SetDraining keeps creates and other nodes' sandboxes away, or lets them come again.
func (m *Manager) SetDraining(on bool) { m.draining.Store(on) }

// Drain moves every sandbox to other nodes, with its processes, also those that start
// meanwhile. Those that cannot move stay as they were.
func (m *Manager) Drain(ctx context.Context, peers *cluster.Caller) api.Drain {
	out, tried := api.Drain{Stayed: []api.Stayed{}}, map[*sandbox]bool{}
	for {
		for m.starting.Load()+m.adopting.Load() > 0 && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		all := slices.DeleteFunc(m.all(), func(s *sandbox) bool { return tried[s] })
		if len(all) == 0 {
			return out
		}
		for i, err := range tryAll(all, func(s *sandbox) error { return m.move(ctx, s, peers) }) {
			if tried[all[i]] = true; all[i].disowned.Load() {
				out.Moved++
			} else if err != nil && all[i].ctx.Err() == nil {
				out.Stayed = append(out.Stayed, api.Stayed{SandboxID: all[i].now.Load().ID, Message: err.Error()})
			}
		}
	}
}

func tryAll(all []*sandbox, do func(*sandbox) error) []error {
	failures := make([]error, len(all))
	var group errgroup.Group
	group.SetLimit(movers)
	for i, s := range all {
		group.Go(func() error {
			failures[i] = do(s)
			return nil
		})
	}
	_ = group.Wait()
	return failures
}

func (m *Manager) move(ctx context.Context, s *sandbox, peers *cluster.Caller) error {
	if _, err := peers.Place(ctx, cluster.Wish{Not: []string{m.opts.Cluster.ID}}); err != nil { // which spares it a pause
		return err
	}
	return m.inTurn(ctx, s, func(s *sandbox, _ view) (err error) {
		s.replacing.Store(true)
		defer s.replacing.Store(false)
		if err := m.commitCheckpoints(ctx, s); err != nil {
			return err
		}
		if v := *s.now.Load(); v.State == Running {
			v.Idle, v.Parked = true, true
			if err := m.pause(s, v); err != nil {
				return err
			}
		}
		if err = m.commitNow(ctx, s); err == nil {
			err = m.handOver(ctx, s, peers)
		}
		if err != nil && s.ctx.Err() == nil && s.now.Load().Parked {
			_, failed := m.wake(s, *s.now.Load())
			return errors.Join(err, failed)
		}
		return err
	})
}

// leave parks every sandbox and offers it, so that other nodes go on from where this one stops.
func (m *Manager) leave() {
	m.draining.Store(true)
	defer time.AfterFunc(leaveTime, m.beginClosing).Stop()
	all := m.all()
	for i, err := range tryAll(all, func(s *sandbox) error {
		return m.inTurn(s.ctx, s, func(s *sandbox, v view) error {
			if v.State == Running {
				m.park(s, v)
			}
			if err := m.commitCheckpoints(s.ctx, s); err != nil || s.now.Load().State != Paused {
				return err
			}
			return m.commitNow(s.ctx, s)
		})
	}) {
		if err != nil {
			m.opts.Log.Warn("cannot offer a sandbox to other nodes before stopping", "sandbox", all[i].now.Load().ID, "error", err)
		}
	}
}

// commitCheckpoints makes all durable. The caller has the turn.
func (m *Manager) commitCheckpoints(ctx context.Context, s *sandbox) (err error) {
	for _, c := range s.now.Load().Checkpoints {
		if c.Capture == "" {
			continue
		} else if c.Manifest, err = m.storeCheckpoint(ctx, s, c); err != nil {
			return err
		} else if err = m.recordCheckpoint(s, c); err != nil {
			return err
		}
	}
	return nil
}

// commitNow makes a paused sandbox durable, and waits for its VMM's exit. The caller has the turn.
func (m *Manager) commitNow(ctx context.Context, s *sandbox) error {
	if s.previous != nil {
		<-s.previous.Alive().Done()
	}
	r := s.now.Load().Record
	if r.Saved != nil && r.Durable() {
		return nil
	}
	manifest, err := m.store(ctx, s, r)
	if err == nil {
		err = m.recordDurable(s, r, manifest)
	}
	if err == nil {
		err = m.records.sync(r.ID) // before the capture goes
	}
	if err == nil {
		s.supersede()
	}
	return err
}

// handOver has another node take a durable sandbox. The caller has the turn.
func (m *Manager) handOver(ctx context.Context, s *sandbox, peers *cluster.Caller) error {
	r := s.now.Load().Record
	offer, err := offerOf(r)
	if err != nil {
		return err
	}
	if _, err := peers.Move(ctx, r.ID, cluster.Claim{Node: m.opts.Cluster.ID, Epoch: r.Epoch, Offer: offer}); err != nil {
		return err
	}
	m.disown(s)
	m.destroy(s)
	return nil
}
