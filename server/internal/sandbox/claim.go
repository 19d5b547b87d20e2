package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"aenv/internal/cluster"
	"aenv/repo"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// Ownership is a record's part in a cluster. A sandbox has no claim in etcd until it is
// first offered to other nodes. From then on its node asks etcd before it runs it.
type Ownership struct {
	Epoch int `json:"epoch,omitempty"`
	// Claimed says that etcd may have a claim.
	Claimed bool `json:"claimed,omitempty"`
	// Saved is set before it is offered, and cleared only after the offer is withdrawn.
	Saved *Saved `json:"saved,omitempty"`
}

// Saved is the durable state that another node may go on from.
type Saved struct {
	Manifest repo.Digest  `json:"manifest"`
	Model    repo.Machine `json:"model"`
	DiskOnly bool         `json:"diskOnly,omitempty"`
	Time     time.Time    `json:"time"`
	// Behind says that the sandbox has run on since.
	Behind bool `json:"behind,omitempty"`
}

// savedName keeps a manifest from the collector. Each has its own, so that a node which
// has lost a sandbox cannot move the name of its new owner.
func savedName(id string, manifest repo.Digest) string {
	return template.CheckpointDir + id + "/saved-" + manifest.Hex()[:16]
}

var errTaken = fault.New(fault.ErrNotFound, "the sandbox was not found: another node has taken it over")

func (m *Manager) owns(r *Record, claim *cluster.Claim) bool {
	if claim == nil {
		return r.Epoch == 0
	}
	return claim.Node == m.opts.Cluster.ID && claim.Epoch == r.Epoch
}

// classify gives up a sandbox that has been taken. The caller has the turn.
func (m *Manager) classify(s *sandbox, err error) error {
	switch {
	case errors.Is(err, errTaken):
		m.disown(s)
		m.destroy(s)
	case errors.Is(err, cluster.ErrUnavailable), errors.Is(err, machine.ErrFenced):
		return fault.New(fault.ErrBusy, "%w", err)
	}
	return err
}

// disown takes a sandbox out of sight without an ending, and stops it. It needs no turn.
func (m *Manager) disown(s *sandbox) {
	s.concluding.Lock()
	defer s.concluding.Unlock()
	if s.disowned.Swap(true) {
		return
	}
	s.concluded = true
	v := s.now.Load()
	m.note(s, "another node has taken it over")
	m.forget(s)
	if s.cancel(); v.machine != nil {
		v.machine.Stop()
	}
}

// offer writes r's claim, with r.Saved as its offer, and returns r as it then is. It records
// the offer first, but none of r's other changes. The caller has the turn.
func (m *Manager) offer(s *sandbox, r Record) (Record, error) {
	err := m.opts.Cluster.Change(s.ctx, r.ID, func(now *cluster.Claim) (*cluster.Claim, error) {
		v := *s.now.Load()
		if !m.owns(&v.Record, now) {
			return nil, errTaken
		} else if s.releasing.Load() {
			return nil, fault.New(fault.ErrBusy, "sandbox %s is being deleted", r.ID)
		}
		claim := &cluster.Claim{Node: m.opts.Cluster.ID, Epoch: r.Epoch}
		if r.Claimed = true; r.Saved == nil {
			return claim, nil
		}
		var err error
		if v.Saved == nil {
			v.Claimed, v.Saved = true, r.Saved
			if err = m.update(s, v); err == nil {
				err = m.records.sync(v.ID)
			}
		}
		if err == nil {
			claim.Offer, err = offerOf(r)
		}
		return claim, err
	})
	return r, m.classify(s, err)
}

// offerOf holds the record that another node is to begin with.
func offerOf(r Record) (offer *cluster.Offer, err error) {
	saved := r.Saved
	offer = &cluster.Offer{Running: saved.Behind, Template: r.Template}
	if !saved.DiskOnly {
		offer.Identity = Identity(saved.Model)
	}
	offer.Record, err = json.Marshal(r.asSaved())
	return offer, err
}

// asSaved is the record of the sandbox at its saved state. One that is running is to run on
// at once, and its owner is to see no pause.
func (r Record) asSaved() Record {
	if r.State == Running {
		r.Idle, r.Parked = true, true
	}
	r.Version, r.State, r.Capture = recordVersion, Paused, ""
	r.Manifest, r.Model, r.DiskOnly = r.Saved.Manifest, r.Saved.Model, r.Saved.DiskOnly
	for _, c := range r.Checkpoints {
		if c.Capture != "" {
			r.dropCheckpoint(c)
		}
	}
	return r
}

// Identity is equal for machines that the same nodes restore.
func Identity(model repo.Machine) string {
	return repo.Sum(fmt.Appendln(nil, model.Runtime, model.Version, model.Model, model.CPU)).Hex()[:16]
}

// amend is update for a change that a node which takes the sandbox over has to know of.
func (m *Manager) amend(s *sandbox, v view) (err error) {
	if v.Saved != nil {
		if v.Record, err = m.offer(s, v.Record); err != nil {
			return err
		}
	}
	return m.update(s, v)
}

// save offers a manifest in place of any other, and records v. The caller has the turn, and
// has named the manifest.
func (m *Manager) save(s *sandbox, v view, saved Saved) (err error) {
	old := v.Saved
	v.Saved, v.Named = &saved, true
	if v.machine != nil {
		if err := v.machine.Tether(); err != nil {
			return m.classify(s, err)
		}
	}
	if err := m.amend(s, v); err != nil {
		return err
	}
	if old != nil && old.Manifest != saved.Manifest {
		m.unsaveLater(v.ID, old.Manifest)
	}
	return nil
}

// unsaveLater removes a name, or else leaves it to go with its sandbox.
func (m *Manager) unsaveLater(id string, manifest repo.Digest) {
	m.background(func() { _ = m.deleteName(savedName(id, manifest)) })
}

// reclaim makes sure that no other node can start the sandbox while this one has its lease,
// and returns its record as it is to run. The caller has the turn.
func (m *Manager) reclaim(s *sandbox, r Record) (Record, error) {
	if r.Saved == nil {
		return r, nil
	}
	behind, next := *r.Saved, r
	if behind.Behind, next.Saved = true, &behind; m.opts.CheckpointInterval > 0 {
		next.State = Running
	}
	next, err := m.offer(s, next)
	r.Ownership = next.Ownership
	return r, err
}

// withdraw ends the offer of a sandbox that has started, unless it is to have periodic checkpoints.
func (m *Manager) withdraw(s *sandbox, r Record, vm *machine.Machine) (_ Record, err error) {
	if r.Saved == nil || m.opts.CheckpointInterval > 0 {
		return r, nil
	}
	r.Saved = nil
	if r, err = m.offer(s, r); err == nil {
		vm.Untether()
	}
	return r, err
}

// offerAgain keeps trying to bring a durable sandbox's offer up to date, which a failed start
// or a restart may have left otherwise.
func (m *Manager) offerAgain(s *sandbox) {
	if s.offering.Swap(true) {
		return
	}
	m.background(func() {
		m.retry(s.ctx, "offering it to other nodes", s.now.Load().ID, func() error {
			return m.inTurn(s.ctx, s, func(s *sandbox, v view) (err error) {
				if v.Durable() && v.Saved != nil {
					err = m.amend(s, v)
				}
				s.offering.Store(err != nil)
				return err
			})
		})
	})
}

// release removes the claim of a sandbox that has ended, or gives errTaken.
func (m *Manager) release(ctx context.Context, r Record) error {
	if !r.Claimed || m.opts.Cluster == nil {
		return nil
	}
	return m.opts.Cluster.Change(ctx, r.ID, func(now *cluster.Claim) (*cluster.Claim, error) {
		switch {
		case now != nil && now.Ended:
			return now, nil
		case !m.owns(&r, now):
			return nil, errTaken
		case r.Epoch == 0:
			return nil, nil
		}
		return &cluster.Claim{Node: m.opts.Cluster.ID, Epoch: r.Epoch, Ended: true}, nil
	})
}

// Check gives a sandbox up if another node has taken it over.
func (m *Manager) Check(ctx context.Context, id string) error {
	s, unknown := m.find(id)
	if unknown != nil || s.adopting.Load() || s.now.Load().Saved == nil {
		return nil
	}
	before := s.now.Load().Record
	claim, err := m.opts.Cluster.Claim(ctx, id)
	if err != nil || m.owns(&before, claim) {
		return err
	}
	m.disown(s)
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	m.destroy(s)
	return nil
}

// Regain follows a time without a lease: it gives up what has been taken, and lets the rest run on.
func (m *Manager) Regain(ctx context.Context) error {
	return m.opts.Host.Unfence(func() error {
		if !m.opts.Cluster.Safe() {
			return machine.ErrFenced
		}
		for _, s := range m.all() {
			if err := m.Check(ctx, s.now.Load().ID); err != nil {
				return err
			}
		}
		return nil
	})
}

// NodeID is empty for a node that is alone.
func (m *Manager) NodeID() string {
	if m.opts.Cluster == nil {
		return ""
	}
	return m.opts.Cluster.ID
}

// stillOwned makes tombstones of the records of sandboxes that were taken while the node was down.
func (m *Manager) stillOwned(ctx context.Context, records []Record) error {
	for i, r := range records {
		if r.Saved == nil || r.State == deleted {
			continue
		} else if m.opts.Cluster == nil {
			return fmt.Errorf("sandbox %s belongs to a cluster, whose other nodes may be running it: set [cluster] again, and drain the node first", r.ID)
		}
		if claim, err := m.opts.Cluster.Claim(ctx, r.ID); err != nil {
			return err
		} else if !m.owns(&r, claim) {
			m.opts.Log.Info("another node has taken it over", "sandbox", r.ID)
			records[i] = r.tombstone()
		}
	}
	return nil
}
