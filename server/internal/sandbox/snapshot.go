package sandbox

import (
	"context"

	"aenv/repo"
	"aenv/server/internal/template"
)

// Snapshot stores a sandbox as a template, under a fresh name if name is empty,
// and returns once that is durable. A running sandbox stalls only for the capture.
func (m *Manager) Snapshot(ctx context.Context, id, name string) (repo.Ref, error) {
	if name == "" {
		name = newID()
	}
	if err := template.CheckName(name); err != nil {
		return repo.Ref{}, err
	}
	var manifest repo.Digest
	var capture string
	err := m.with(ctx, id, func(s *sandbox, v view) (err error) {
		switch {
		case v.State == Running:
			capture, err = v.machine.Checkpoint(m.flush(s, v))
		case v.Durable():
			manifest = v.Manifest
		default: // holding the turn keeps its capture in place
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(s.ctx, cancel)()
			manifest, err = m.opts.Host.Commit(ctx, v.Capture)
		}
		return err
	})
	if capture != "" {
		defer m.opts.Host.Drop(capture)
		manifest, err = m.opts.Host.Commit(ctx, capture)
	}
	if err != nil {
		return repo.Ref{}, err
	}
	return m.opts.Templates.Publish(ctx, name, id, manifest)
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
