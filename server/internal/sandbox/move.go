package sandbox

import (
	"context"
	"errors"
	"slices"
	"time"

	"aenv/internal/wait"
	"aenv/server/api"
	"aenv/server/internal/fault"
)

const (
	// movers is how many sandboxes a drain moves at once.
	movers = 8
	// leaveTime is how long a node that stops keeps offering its sandboxes.
	leaveTime = 2 * time.Minute
)

// Peers are the other nodes.
type Peers interface {
	// Exist says why none could take a sandbox, if so.
	Exist(context.Context) error
	// HandOver has one adopt a sandbox that is on offer.
	HandOver(context.Context, Record) error
	// Take makes a sandbox that is on offer at an epoch this node's. It passes the record to
	// keep first, perhaps more than once. After fault.ErrBusy it may have succeeded.
	Take(ctx context.Context, id string, epoch int, keep func(Record) error) error
}

var errDraining = fault.New(fault.ErrFull, "the node is draining")

// SetDraining keeps creates and other nodes' sandboxes away, or lets them come again.
func (m *Manager) SetDraining(on bool) { m.draining.Store(on) }

// Drain moves every sandbox to other nodes, with its processes, also those that start
// meanwhile. Those that cannot move stay as they were.
func (m *Manager) Drain(ctx context.Context, peers Peers) api.Drain {
	out, tried := api.Drain{Stayed: []api.Stayed{}}, map[*sandbox]bool{}
	for {
		for m.starting.Load()+m.adopting.Load() > 0 && wait.For(ctx, 10*time.Millisecond) {
			continue
		}
		all := slices.DeleteFunc(m.index.all(), func(s *sandbox) bool { return tried[s] || s.over() })
		if len(all) == 0 {
			return out
		}
		for i, err := range each(all, movers, func(s *sandbox) error {
			if err := peers.Exist(ctx); err != nil { // which spares it a pause
				return err
			}
			return s.whileAlive(ctx, func(v view) error { return s.move(ctx, v, peers) })
		}) {
			if tried[all[i]] = true; all[i].taken.Load() != nil {
				out.Moved++
			} else if err != nil && all[i].ctx.Err() == nil {
				out.Stayed = append(out.Stayed, api.Stayed{SandboxID: all[i].id, Message: err.Error()})
			}
		}
	}
}

func (s *sandbox) move(ctx context.Context, v view, peers Peers) error {
	s.replacing.Store(true)
	defer s.replacing.Store(false)
	err := s.offer(ctx, v, Drain)
	if err == nil {
		err = peers.HandOver(ctx, s.view().Record)
	}
	if err == nil {
		return s.noticeLoss(ErrTaken)
	}
	if v = s.view(); v.Interrupted() && s.ctx.Err() == nil && s.resume(v, 0) != nil {
		s.resumeSoon()
	}
	return err
}

// offer leaves a sandbox paused, durable and on offer to other nodes, with its VMM gone.
func (s *sandbox) offer(ctx context.Context, v view, cause Cause) error {
	err := s.storeAll(ctx, v) // its checkpoints, while it still runs
	if v = s.view(); err == nil && v.machine != nil {
		v.StoppedAt = time.Now().UTC()
		if err = s.pause(v, cause, false); err == nil {
			err = s.storeAll(ctx, s.view())
		}
	}
	if s.awaitExit(); err == nil && (s.view().Saved == nil || s.chores.unpublished.Load()) {
		err = s.publish(s.view())
	}
	return err
}

// Leave pauses and offers every sandbox, so that other nodes go on from where this one stops. Close follows it.
func (m *Manager) Leave() {
	m.draining.Store(true)
	defer time.AfterFunc(leaveTime, m.beginClosing).Stop()
	each(m.index.all(), movers, func(s *sandbox) error {
		err := s.whileAlive(s.ctx, func(v view) error { return s.offer(s.ctx, v, Restart) })
		if err != nil && !s.over() {
			m.Log.Warn("cannot offer a sandbox to other nodes before stopping", "sandbox", s.id, "error", err)
		}
		return err
	})
}

// OfferAll has every durable sandbox offered anew, since a restart may have cut that short, or the node may have been alone.
func (m *Manager) OfferAll() {
	for _, s := range m.index.all() {
		s.republish()
	}
}

// Adopt takes over a sandbox that another node has offered at the given epoch. One that
// was running is resumed behind the answer, before any request reaches it.
func (m *Manager) Adopt(ctx context.Context, peers Peers, id string, epoch int) error {
	if err := m.enter(); err != nil {
		return err
	}
	defer m.work.Done()
	m.adopting.Add(1)
	defer m.adopting.Add(-1)
	if m.draining.Load() {
		return errDraining
	} else if err := m.Check(ctx, id); err != nil { // it may have been here before
		return err
	}
	var s *sandbox
	err := peers.Take(ctx, id, epoch, func(r Record) (err error) {
		if r.repay(); s == nil {
			if s, err = m.admit(r); err != nil {
				return err
			}
		}
		return errors.Join(m.Endings.Delete(id), s.become(view{Record: r}), m.Records.Sync())
	})
	if s == nil {
		return err
	}
	defer s.endTurn()
	// If the answer was lost, it stays as one that may have been taken: it cannot run without asking.
	if s.adopting.Store(false); errors.Is(err, fault.ErrBusy) {
		s.republish()
	} else if err != nil {
		s.taken.Store(&ErrTaken)
		return err
	}
	s.note("moved here", "epoch", s.view().Epoch)
	s.arrive(s.view())
	return err
}

// admit returns a sandbox with its turn held, if the node can run it.
func (m *Manager) admit(r Record) (_ *sandbox, err error) {
	if !r.DiskOnly {
		err = m.Host.CanRestore(r.Model)
	}
	if err == nil && r.Interrupted() {
		err = m.Host.Room()
	}
	if err != nil {
		return nil, err
	}
	s := m.newSandbox(r)
	if s.adopting.Store(true); !m.index.update(s, s.now.Load()) {
		s.cancel()
		return nil, fault.New(fault.ErrConflict, "sandbox %s is on this node already", r.ID)
	}
	return s, nil
}

// Check gives a sandbox up if another node has taken it over.
func (m *Manager) Check(ctx context.Context, id string) error {
	s := m.index.get(id)
	if s == nil || s.adopting.Load() {
		return nil
	}
	if err := s.noticeLoss(m.Owner.Check(ctx, s.view().Record)); !errors.Is(err, ErrTaken) {
		return err
	}
	s.catchUp()
	return nil
}

// CheckAll follows a time in which sandboxes could be taken.
func (m *Manager) CheckAll(ctx context.Context) error {
	return errors.Join(each(m.index.all(), movers, func(s *sandbox) error { return m.Check(ctx, s.id) })...)
}
