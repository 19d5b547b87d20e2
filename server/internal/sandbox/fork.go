package sandbox

import (
	"cmp"
	"context"
	"sync"
	"time"

	"aenv/internal/crash"
	"aenv/server/api"
)

// Child is one result of a fork.
type Child struct {
	Record Record
	Err    error
}

// ForkOptions say what children to start.
type ForkOptions struct {
	Count   int
	Timeout time.Duration
	// Checkpoint, unless zero, is what they start from in place of the present state.
	Checkpoint int
}

// Fork starts children from one moment of a sandbox, which goes on as it was.
func (m *Manager) Fork(ctx context.Context, id string, options ForkOptions) (_ []Child, err error) {
	defer m.measure("fork", id, time.Now(), &err)
	var settings Settings
	b := birth{timeout: options.Timeout, origin: api.Origin{SandboxID: id, CheckpointID: options.Checkpoint}}
	release := func() {}
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		m.note(s, "forking", "children", options.Count)
		settings, b.source, b.secure, b.origin.Template = v.Settings, v.source(), v.AccessToken != "", v.Template
		if v.State == Running {
			settings.Egress.Resolved, settings.Harm = v.machine.Egress().Resolved, cmp.Or(v.machine.DiskFailure(), v.Harm)
		}
		if options.Checkpoint != 0 {
			var c Checkpoint
			c, err = v.checkpoint(options.Checkpoint)
			b.source, settings.Model = c.source(), c.Model
		} else if v.State == Running {
			b.source.Capture, err = v.machine.Checkpoint(false)
		}
		release = m.hold(b.source)
		return err
	})
	defer release()
	if err != nil {
		return nil, err
	}
	crash.At("fork.captured")
	defer crash.At("fork.started")
	return m.spawnAll(ctx, options.Count, settings, b), nil
}

// CreateMany starts count sandboxes from one template or snapshot.
func (m *Manager) CreateMany(ctx context.Context, spec Spec, count int) (_ []Child, err error) {
	defer m.measure("fork", "", time.Now(), &err)
	settings, b, err := m.prepare(ctx, spec)
	if err != nil {
		return nil, err
	}
	return m.spawnAll(ctx, count, settings, b), nil
}

func (m *Manager) spawnAll(ctx context.Context, count int, settings Settings, b birth) []Child {
	children := make([]Child, count)
	var starts sync.WaitGroup
	for i := range children {
		starts.Go(func() { children[i].Record, children[i].Err = m.spawn(ctx, settings, b) })
	}
	starts.Wait()
	for _, child := range children {
		if ctx.Err() != nil && child.Err == nil { // nobody will learn of it
			_ = m.Delete(child.Record.ID)
		}
	}
	return children
}
