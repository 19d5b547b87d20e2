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
	name := cmp.Or(options.Name, newID())
	if err := template.CheckName(name); err != nil {
		return ref, err
	}
	snapshot := template.Snapshot{Name: name, SandboxID: id}
	// A capture keeps its manifest from the collector, so it must outlast this.
	publish := func(ctx context.Context, source blockd.Source) (err error) {
		if source.Capture != "" {
			if source.Manifest, err = m.opts.Host.Commit(ctx, source.Capture); err != nil {
				return err
			}
		}
		crash.At("snapshot.stored")
		snapshot.Manifest, snapshot.Expires = source.Manifest, after(time.Now(), cmp.Or(options.Retention, m.opts.SnapshotRetention))
		ref, err = m.opts.Templates.Publish(ctx, snapshot)
		crash.At("snapshot.named")
		return err
	}
	var capture string
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		m.note(s, "taking a snapshot", "name", name)
		snapshot.Size = template.Size{CPUs: v.Model.CPUs, MemoryMiB: v.Model.MemoryMiB}
		switch {
		case v.State == Running && options.DiskOnly:
			if err = m.askGuest(s, v.machine.Flush); err == nil {
				capture, err = v.machine.CheckpointDisk()
			}
			return err
		case v.State == Running:
			capture, err = v.machine.Checkpoint(m.flush(s, v))
			return err
		case options.DiskOnly && !v.DiskOnly:
			return fault.New(fault.ErrConflict, "sandbox %s is paused with files in its memory: resume it for a snapshot of its disk alone", id)
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.ctx, cancel)()
		return publish(ctx, v.source()) // holding the turn keeps its capture in place
	})
	if capture != "" {
		defer m.opts.Host.Drop(capture)
		err = publish(ctx, blockd.Source{Capture: capture})
	}
	return ref, err
}

// flush reports whether the guest wrote its files out in time. Its memory holds
// them either way; only a reader of the bare disk would miss them.
func (m *Manager) flush(s *sandbox, v view) bool {
	err := m.askGuest(s, v.machine.Flush)
	if err != nil {
		m.noteAt(slog.LevelWarn, s, "the guest did not flush before its snapshot", "error", err)
	}
	return err == nil
}
