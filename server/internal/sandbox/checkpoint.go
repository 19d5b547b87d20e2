package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/crash"
	"aenv/repo"
	"aenv/server/internal/fault"
	"aenv/server/internal/template"
)

// MaxCheckpoints is how many one sandbox may have.
const MaxCheckpoints = 1000

// Checkpoint is a state that a sandbox can go back to, for as long as it lives.
type Checkpoint struct {
	ID   int       `json:"id"`
	Name string    `json:"name,omitempty"`
	Time time.Time `json:"time"`
	// Parent is the checkpoint that the sandbox had last taken or gone back to, if any.
	Parent int          `json:"parent,omitempty"`
	Model  repo.Machine `json:"model"`
	// It is local while it has a Capture, and durable once it has a Manifest instead.
	Capture  string      `json:"capture,omitempty"`
	Manifest repo.Digest `json:"manifest,omitzero"`
	DiskOnly bool        `json:"diskOnly,omitempty"`
	Flushed  bool        `json:"flushed,omitempty"`
}

func (c Checkpoint) source() blockd.Source {
	return blockd.Source{Capture: c.Capture, Manifest: c.Manifest, DiskOnly: c.DiskOnly}
}

// CheckpointName is a durable checkpoint's name in the repository.
func CheckpointName(sandboxID string, id int) string {
	return fmt.Sprint(template.CheckpointDir, sandboxID, "/", id)
}

func (r *Record) checkpoint(id int) (Checkpoint, error) {
	if at := slices.IndexFunc(r.Checkpoints, func(c Checkpoint) bool { return c.ID == id }); at >= 0 {
		return r.Checkpoints[at], nil
	}
	return Checkpoint{}, fault.New(fault.ErrNotFound, "sandbox %s has no checkpoint %d", r.ID, id)
}

// Checkpoint returns once the sandbox's present state is sealed in staging, and wakes it
// only for a flush. The checkpoint becomes durable in the background.
func (m *Manager) Checkpoint(ctx context.Context, id, name string, flush bool) (c Checkpoint, err error) {
	defer m.measure("checkpoint", id, time.Now(), &err)
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		if len(v.Checkpoints) == MaxCheckpoints {
			return fault.New(fault.ErrConflict, "sandbox %s has %d checkpoints, which is the limit: delete some", id, MaxCheckpoints)
		}
		if flush {
			if v, err = m.wake(s, v); err != nil {
				return err
			}
		}
		c = Checkpoint{ID: v.LastCheckpoint + 1, Name: name, Time: time.Now().UTC(), Parent: v.Head, Model: v.Model}
		if v.State == Running {
			c.Flushed = flush && m.flush(s, v)
			if c.Capture, err = v.machine.Mark(c.Flushed); err != nil {
				return err
			}
			crash.At("checkpoint.captured")
		} else {
			c.Capture, c.Manifest, c.DiskOnly, c.Flushed = v.Capture, v.Manifest, v.DiskOnly, v.DiskOnly
		}
		defer m.hold(c.source())()
		v.Checkpoints, v.Head, v.LastCheckpoint, v.Named = append(slices.Clip(v.Checkpoints), c), c.ID, c.ID, true
		if c.Capture == "" && v.Saved != nil { // another node may have it, and have given this number out
			reserved := *s.now.Load()
			reserved.LastCheckpoint = c.ID
			err = m.amend(s, reserved)
		}
		if c.Capture == "" && err == nil { // the sandbox's own name will move on
			err = m.nameCheckpoint(ctx, s, c, false)
		}
		if err == nil {
			err = m.amend(s, v)
		}
		if err == nil {
			crash.At("checkpoint.recorded")
			m.commitCheckpointLater(s, c)
			m.note(s, "took a checkpoint", "checkpoint", c.ID)
		}
		return err
	})
	return c, err
}

// commitCheckpointLater makes a local checkpoint durable, and then lets its capture go.
// The caller has the turn.
func (m *Manager) commitCheckpointLater(s *sandbox, c Checkpoint) {
	if c.Capture == "" {
		return
	}
	release, id := m.hold(c.source()), s.now.Load().ID
	m.background(func() {
		defer release()
		if sleep(s.ctx, m.opts.CommitDelay) {
			m.retry(s.ctx, "committing a checkpoint", id, func() error { return m.commitCheckpoint(s, c) })
		}
		s.turn <- struct{}{} // whoever has it may have read the record before the sandbox ended
		<-s.turn
	})
}

func (m *Manager) commitCheckpoint(s *sandbox, c Checkpoint) (err error) {
	if _, gone := s.now.Load().checkpoint(c.ID); gone != nil {
		return nil //nolint:nilerr // It has been deleted.
	}
	if c.Manifest, err = m.storeCheckpoint(s.ctx, s, c); errors.Is(err, repo.ErrNotFound) {
		return errors.Join(err, m.inTurn(s.ctx, s, m.dropLostCheckpoints))
	} else if err != nil {
		return err
	}
	crash.At("checkpoint.named")
	if err := m.inTurn(s.ctx, s, func(s *sandbox, _ view) error { return m.recordCheckpoint(s, c) }); err != nil {
		return err
	}
	return m.records.sync(s.now.Load().ID) // before the capture goes
}

// storeCheckpoint commits and names a local one. It needs no turn.
func (m *Manager) storeCheckpoint(ctx context.Context, s *sandbox, c Checkpoint) (_ repo.Digest, err error) {
	if c.Manifest, err = m.opts.Host.Commit(ctx, c.Capture); err != nil {
		return repo.Digest{}, err
	}
	return c.Manifest, m.nameCheckpoint(m.ctx, s, c, true)
}

// recordCheckpoint notes that it is durable. The caller has the turn.
func (m *Manager) recordCheckpoint(s *sandbox, c Checkpoint) error {
	v := *s.now.Load()
	v.Checkpoints = slices.Clone(v.Checkpoints)
	for i := range v.Checkpoints {
		if v.Checkpoints[i].ID == c.ID {
			v.Checkpoints[i].Capture, v.Checkpoints[i].Manifest = "", c.Manifest
		}
	}
	return m.amend(s, v)
}

// nameCheckpoint sets no name for a recorded one that has been deleted since.
func (m *Manager) nameCheckpoint(ctx context.Context, s *sandbox, c Checkpoint, recorded bool) error {
	s.naming.Lock()
	defer s.naming.Unlock()
	now := s.now.Load()
	if _, gone := now.checkpoint(c.ID); gone != nil && recorded {
		return nil
	}
	_, err := m.opts.Repo.SetName(ctx, repo.Ref{Name: CheckpointName(now.ID, c.ID), Manifest: c.Manifest})
	return err
}

// dropLostCheckpoints forgets those whose captures the block server could not read at its start.
func (m *Manager) dropLostCheckpoints(s *sandbox, v view) error {
	status, err := m.opts.Host.Blocks.Status(s.ctx)
	if err != nil {
		return err
	}
	for _, c := range v.Checkpoints {
		if c.Capture != "" && !slices.Contains(status.Captures, c.Capture) {
			v.dropCheckpoint(c)
			m.opts.Log.Error("a checkpoint is lost: "+captureDamaged, "sandbox", v.ID, "checkpoint", c.ID)
		}
	}
	return m.update(s, v)
}

// dropCheckpoint gives a checkpoint's place in the tree to its parent.
func (r *Record) dropCheckpoint(gone Checkpoint) {
	gone, _ = r.checkpoint(gone.ID) // its parent may have changed
	r.Checkpoints = slices.DeleteFunc(slices.Clone(r.Checkpoints), func(c Checkpoint) bool { return c.ID == gone.ID })
	for i := range r.Checkpoints {
		if r.Checkpoints[i].Parent == gone.ID {
			r.Checkpoints[i].Parent = gone.Parent
		}
	}
	if r.Head == gone.ID {
		r.Head = gone.Parent
	}
}

// DeleteCheckpoint disturbs nothing that descends from it.
func (m *Manager) DeleteCheckpoint(ctx context.Context, id string, checkpoint int) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		c, err := v.checkpoint(checkpoint)
		if err != nil {
			return err
		}
		v.dropCheckpoint(c)
		if err := m.amend(s, v); err != nil {
			return err
		}
		m.background(func() { // or else the next start does
			s.naming.Lock()
			defer s.naming.Unlock()
			m.retry(s.ctx, "removing a name", id, func() error { return m.deleteName(CheckpointName(id, c.ID)) })
		})
		return nil
	})
}

// CheckpointManifest commits a checkpoint now, if need be.
func (m *Manager) CheckpointManifest(ctx context.Context, id string, checkpoint int) (repo.Digest, error) {
	var c Checkpoint
	release := func() {}
	err := m.with(ctx, id, func(_ *sandbox, v view) (err error) {
		c, err = v.checkpoint(checkpoint)
		release = m.hold(c.source())
		return err
	})
	defer release()
	if err != nil || c.Capture == "" {
		return c.Manifest, err
	}
	return m.opts.Host.Commit(ctx, c.Capture)
}

// Rollback replaces a sandbox's memory and disks by a checkpoint's, and leaves it running
// with its ID, tokens and settings. One that was paused runs for timeout, and any other
// keeps its end. If the rollback fails, the sandbox is as it was.
func (m *Manager) Rollback(ctx context.Context, id string, checkpoint int, timeout time.Duration) (r Record, err error) {
	defer m.measure("rollback", id, time.Now(), &err)
	err = m.with(ctx, id, func(s *sandbox, v view) error {
		c, err := v.checkpoint(checkpoint)
		if err != nil {
			return err
		}
		r = v.Record
		r.Model, r.Head = c.Model, c.ID
		replace := func() (err error) {
			r, err = m.start(s, r, c.source(), timeout)
			return err
		}
		if old := v.machine; old != nil {
			r.Harm = cmp.Or(old.DiskFailure(), r.Harm)
			r.Egress.Resolved = old.Egress().Resolved
			s.replacing.Store(true)
			defer s.replacing.Store(false)
			err = old.Yield(replace)
		} else if err = replace(); err == nil {
			s.supersede()
		}
		if err == nil {
			m.note(s, "rolled back", "checkpoint", c.ID)
		}
		return err
	})
	return r, err
}
