package sandbox

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/crash"
	"aenv/repo"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// SnapshotOptions adjust a snapshot.
type SnapshotOptions struct {
	Name      string        // a fresh one if empty
	Retention time.Duration // the node's default if zero
	DiskOnly  bool
}

// Snapshot stores a sandbox as a template, and returns once that is durable. A
// running sandbox stalls only for the capture.
func (m *Manager) Snapshot(ctx context.Context, id string, options SnapshotOptions) (ref repo.Ref, err error) {
	defer m.measure("snapshot", id, time.Now(), &err)
	name := cmp.Or(options.Name, newID())
	if err := template.CheckName(name); err != nil {
		return ref, err
	}
	snapshot := template.Snapshot{Name: name, SandboxID: id}
	var source blockd.Source
	var clock *machine.Timing
	release := func() {}
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		m.note(s, "taking a snapshot", "name", name)
		if v, err = m.wake(s, v); err != nil {
			return err
		}
		snapshot.Size, source = template.Size{CPUs: v.Model.CPUs, MemoryMiB: v.Model.MemoryMiB}, v.source()
		if v.State == Running {
			source.Capture, err = m.captureFlushed(s, v, options.DiskOnly)
			clock = v.machine.Timing()
		} else if options.DiskOnly && !v.DiskOnly {
			return fault.New(fault.ErrConflict, "sandbox %s is paused with files in its memory: resume it for a snapshot of its disk alone", id)
		}
		release = m.hold(source)
		return err
	})
	defer release() // a capture keeps its manifest from the collector
	if err == nil && source.Capture != "" {
		source.Manifest, err = m.opts.Host.Commit(ctx, source.Capture)
	}
	if err != nil {
		return ref, err
	}
	clock.Lap("commit")
	crash.At("snapshot.stored")
	snapshot.Manifest, snapshot.Expires = source.Manifest, after(time.Now(), cmp.Or(options.Retention, m.opts.SnapshotRetention))
	ref, err = m.opts.Templates.Publish(ctx, snapshot)
	clock.Lap("name")
	crash.At("snapshot.named")
	return ref, err
}

func (m *Manager) captureFlushed(s *sandbox, v view, diskOnly bool) (string, error) {
	if diskOnly {
		if err := m.askGuest(s, v.machine.Flush); err != nil {
			return "", err
		}
		return v.machine.CheckpointDisk()
	}
	began := time.Now()
	flushed := m.flush(s, v)
	took := time.Since(began)
	defer v.machine.Timing().Precede("flush", took)
	return v.machine.Checkpoint(flushed)
}

// flush reports whether the guest wrote its files out in time. Its memory holds
// them either way; only a reader of the bare disk would miss them.
func (m *Manager) flush(s *sandbox, v view) bool {
	err := m.askGuest(s, v.machine.Flush)
	if err != nil {
		m.noteAt(slog.LevelWarn, s, "the guest did not flush before its capture", "error", err)
	}
	return err == nil
}
