package sandbox

import (
	"cmp"
	"context"
	"time"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/server/internal/template"
)

// Snapshot stores a sandbox as a template, under a fresh name if name is empty,
// and returns once that is durable. A running sandbox stalls only for the capture.
// The snapshot is kept for retention, or if that is zero for the node's default.
func (m *Manager) Snapshot(ctx context.Context, id, name string, retention time.Duration) (ref repo.Ref, err error) {
	if name == "" {
		name = newID()
	}
	if err := template.CheckName(name); err != nil {
		return ref, err
	}
	// A capture keeps its manifest from the collector, so it must outlast this.
	publish := func(ctx context.Context, source blockd.Source) (err error) {
		if source.Capture != "" {
			if source.Manifest, err = m.opts.Host.Commit(ctx, source.Capture); err != nil {
				return err
			}
		}
		expires := after(time.Now(), cmp.Or(retention, m.opts.SnapshotRetention))
		ref, err = m.opts.Templates.Publish(ctx, name, id, source.Manifest, expires)
		return err
	}
	var capture string
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		if v.State == Running {
			capture, err = v.machine.Checkpoint(m.flush(s, v))
			return err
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
	ctx, cancel := context.WithTimeout(s.ctx, m.opts.GuestTimeout)
	defer cancel()
	err := v.machine.Flush(ctx)
	if err != nil {
		m.opts.Log.Warn("the guest did not flush before its snapshot", "sandbox", v.ID, "error", err)
	}
	return err == nil
}
