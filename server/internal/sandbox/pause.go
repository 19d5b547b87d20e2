package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"aenv/internal/crash"
	"aenv/repo"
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

// Pause returns once the sandbox is sealed in staging. Its VMM exits and it becomes
// durable in the background. If the pause fails, the sandbox runs on.
func (m *Manager) Pause(ctx context.Context, id string, options PauseOptions) error {
	return m.with(ctx, id, func(s *sandbox, v view) (err error) {
		if options != (PauseOptions{}) {
			if v, err = m.wake(s, v); err != nil {
				return err
			}
		}
		switch {
		case v.Idle:
			v.ExpiresAt = after(time.Now(), v.Retention)
			return m.settleIdle(s, v)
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
	err := call(ctx)
	if err != nil && !errors.Is(err, fault.ErrBusy) {
		return fault.New(fault.ErrBusy, "the guest's daemon does not answer: %w", err)
	}
	return err
}

// after returns the end of a retention, which for zero is never.
func after(start time.Time, retention time.Duration) time.Time {
	if retention == 0 {
		return time.Time{}
	}
	return start.Add(retention).UTC()
}

func (m *Manager) pause(s *sandbox, v view) (err error) {
	defer m.measure("pause", v.ID, time.Now(), &err)
	r := v.Record
	patience := m.opts.Host.Timeout
	if r.Idle {
		patience = idlePatience
	}
	err = v.machine.Suspend(r.DiskOnly, patience, func(capture string) error {
		r.State, r.Capture, r.Named = Paused, capture, true
		r.Egress.Resolved, r.Harm = v.machine.Egress().Resolved, cmp.Or(v.machine.DiskFailure(), r.Harm)
		return m.update(s, view{Record: r})
	})
	if err != nil {
		return err
	}
	s.previous = v.machine
	m.commitLater(s, r)
	m.background(func() { m.opts.Host.Warm(m.ctx, r.source()) })
	if r.Idle {
		m.note(s, "idle", "run", r.Run)
	} else {
		m.note(s, "paused", "run", r.Run, "memory", !r.DiskOnly)
	}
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
		resumed = v.Shown() == Paused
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

func (m *Manager) resume(s *sandbox, r Record, timeout time.Duration) (_ Record, err error) {
	defer m.measure("resume", r.ID, time.Now(), &err)
	r, err = m.start(s, r, r.source(), timeout)
	if err == nil {
		crash.At("resume.recorded")
		s.supersede()
	}
	return r, err
}
