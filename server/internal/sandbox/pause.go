package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"aenv/internal/crash"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/template"
)

// PauseOptions adjust a pause.
type PauseOptions struct {
	// DiskOnly drops the memory, so that the sandbox boots when it is resumed.
	DiskOnly bool
	// Healthy fails the pause unless the guest's daemon answers first.
	Healthy bool
}

// Pause returns once the sandbox is sealed in staging and its VMM is gone. It
// becomes durable in the background. If the pause fails, the sandbox runs on.
func (m *Manager) Pause(ctx context.Context, id string, options PauseOptions) error {
	return m.with(ctx, id, func(s *sandbox, v view) (err error) {
		switch {
		case v.State != Running:
			return fault.New(fault.ErrConflict, "sandbox %s is already paused", id)
		case options.DiskOnly:
			err = m.askGuest(s, v.machine.Flush)
		case options.Healthy:
			err = m.askGuest(s, v.machine.Health)
		}
		if err != nil {
			return err
		}
		v.ExpiresAt, v.DiskOnly = after(time.Now(), v.Retention), options.DiskOnly
		return m.pause(s, v)
	})
}

// askGuest makes a call that the guest has GuestTimeout to answer.
func (m *Manager) askGuest(s *sandbox, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(s.ctx, m.opts.GuestTimeout)
	defer cancel()
	if err := call(ctx); err != nil {
		return fault.New(fault.ErrBusy, "the guest's daemon does not answer: %w", err)
	}
	return nil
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
	err := v.machine.Suspend(r.DiskOnly, func(capture string) error {
		r.State, r.Capture, r.Named = Paused, capture, true
		r.Egress.Resolved, r.Harm = v.machine.Egress().Resolved, cmp.Or(v.machine.DiskFailure(), r.Harm)
		return m.update(s, view{Record: r})
	})
	if err != nil {
		return err
	}
	m.commitLater(s, r)
	m.background(func() { m.opts.Host.Warm(m.ctx, r.source()) })
	m.note(s, "paused", "run", r.Run, "memory", !r.DiskOnly)
	return nil
}

// ConnectOptions say how a sandbox is to run.
type ConnectOptions struct {
	Timeout time.Duration // the least that it runs from now
	// Size may differ from the sandbox's only if that boots.
	Size template.Size
	// Boot sets a paused sandbox's memory aside.
	Boot bool
	// OnlyPaused makes a sandbox that runs already a conflict.
	OnlyPaused bool
}

// Connect makes sure that a sandbox runs, and reports whether it had to be
// resumed. A failed resume leaves it paused, as it was.
func (m *Manager) Connect(ctx context.Context, id string, options ConnectOptions) (r Record, resumed bool, err error) {
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		resumed = v.State == Paused
		if v.DiskOnly = resumed && (v.DiskOnly || options.Boot); v.DiskOnly {
			v.Model.CPUs = cmp.Or(options.Size.CPUs, v.Model.CPUs)
			v.Model.MemoryMiB = cmp.Or(options.Size.MemoryMiB, v.Model.MemoryMiB)
		}
		if err := cmp.Or(options.Size.Fits(v.Model), withinLimits(options.Size, v.Image)); err != nil {
			return err
		}
		if resumed {
			r, err = m.resume(s, v.Record, options.Timeout)
			return err
		}
		if options.OnlyPaused {
			return fault.New(fault.ErrConflict, "sandbox %s is already running", id)
		}
		r, err = m.extend(s, v, options.Timeout)
		return err
	})
	return r, resumed, err
}

func withinLimits(size template.Size, image *repo.Image) error {
	switch {
	case image == nil:
	case image.MaxCPUs != 0 && size.CPUs > image.MaxCPUs:
		return fault.New(fault.ErrInvalid, "cpuCount %d is above its template's maxCpuCount, %d", size.CPUs, image.MaxCPUs)
	case image.MaxMemoryMiB != 0 && size.MemoryMiB > image.MaxMemoryMiB:
		return fault.New(fault.ErrInvalid, "memoryMB %d is above its template's maxMemoryMB, %d", size.MemoryMiB, image.MaxMemoryMiB)
	}
	return nil
}

func (m *Manager) resume(s *sandbox, r Record, timeout time.Duration) (Record, error) {
	r, err := m.start(s, r, r.source(), timeout)
	if err == nil {
		crash.At("resume.recorded")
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
