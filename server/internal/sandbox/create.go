package sandbox

import (
	"context"
	"crypto/rand"
	"maps"
	"strings"
	"sync"
	"time"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// Spec asks for a new sandbox.
type Spec struct {
	Template   string
	Size       template.Size
	Timeout    time.Duration
	Metadata   map[string]string
	Env        map[string]string
	Secure     bool  // whether its daemon asks for a token
	AutoPause  *bool // nil leaves it to the node
	Retention  time.Duration
	NoInternet bool
}

// newID returns 100 random bits as lowercase letters and digits.
func newID() string { return strings.ToLower(rand.Text()[:20]) }

// Create starts a sandbox. If ctx ends first, there is none.
func (m *Manager) Create(ctx context.Context, spec Spec) (Record, error) {
	t, err := m.opts.Templates.Get(ctx, spec.Template, spec.Size)
	if err != nil {
		return Record{}, err
	}
	like := Record{
		Template: t.Name, Metadata: spec.Metadata, Model: t.Model, DiskBytes: t.DiskBytes,
		AutoPause: m.opts.AutoPause, Retention: spec.Retention, NoInternet: spec.NoInternet,
	}
	if spec.AutoPause != nil {
		like.AutoPause = *spec.AutoPause
	}
	return m.spawn(ctx, like, birth{blockd.Source{Manifest: t.Manifest}, spec.Env, spec.Secure, spec.Timeout})
}

// birth is what a new sandbox needs beside its settings.
type birth struct {
	source  blockd.Source
	env     map[string]string
	secure  bool
	timeout time.Duration
}

// spawn starts a sandbox with the settings of like, and an identity of its own.
func (m *Manager) spawn(ctx context.Context, like Record, b birth) (Record, error) {
	if err := m.enter(); err != nil {
		return Record{}, err
	}
	defer m.work.Done()
	r := Record{
		ID: newID(), Template: like.Template, Metadata: like.Metadata, Model: like.Model, DiskBytes: like.DiskBytes,
		AutoPause: like.AutoPause, Retention: like.Retention, KeepForever: like.KeepForever, NoInternet: like.NoInternet,
	}
	if b.secure {
		r.AccessToken = rand.Text()
	}
	env := map[string]string{}
	maps.Copy(env, b.env)
	env["E2B_SANDBOX"], env["E2B_SANDBOX_ID"], env["E2B_TEMPLATE_ID"] = "true", r.ID, r.Template

	s := m.newSandbox(r)
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	abandon := context.AfterFunc(ctx, s.cancel)
	r, err := m.start(s, r, b.source, env, b.timeout)
	if !abandon() && err == nil {
		m.destroy(s)
		err = ctx.Err()
	}
	if err != nil {
		s.cancel()
		return Record{}, err
	}
	m.mu.Lock()
	m.sandboxes[r.ID] = s
	m.mu.Unlock()
	return r, nil
}

// start begins a sandbox's next run. Its lifetime counts from the moment it is ready.
func (m *Manager) start(s *sandbox, r Record, source blockd.Source, env map[string]string, timeout time.Duration) (Record, error) {
	s.runs++
	r.Run = s.runs
	vm, err := m.opts.Host.Start(s.ctx, machine.Launch{
		Run: r.runName(), Source: source, Model: r.Model, Init: guest.Init{AccessToken: r.AccessToken, Env: env},
	})
	if err != nil {
		return Record{}, err
	}
	r.State, r.StartedAt = Running, time.Now().UTC()
	r.EndAt, r.ExpiresAt, r.Parked = r.StartedAt.Add(timeout), time.Time{}, false
	r.Capture, r.Manifest = "", repo.Digest{}
	if err := m.update(s, view{r, vm}); err != nil {
		vm.Stop()
		return Record{}, err
	}
	m.watch(s, vm)
	m.opts.Log.Info("started", "sandbox", r.ID, "run", r.Run, "template", r.Template, "took", vm.Phases())
	return r, nil
}

// Child is one result of a fork.
type Child struct {
	Record Record
	Err    error
}

// Fork captures a sandbox once and starts count children from that moment. The
// source goes on as it was, running or paused.
func (m *Manager) Fork(ctx context.Context, id string, count int, timeout time.Duration) ([]Child, error) {
	children := make([]Child, count)
	spawnAll := func(parent Record, source blockd.Source) {
		var starts sync.WaitGroup
		for i := range children {
			starts.Go(func() {
				b := birth{source: source, secure: parent.AccessToken != "", timeout: timeout}
				children[i].Record, children[i].Err = m.spawn(ctx, parent, b)
			})
		}
		starts.Wait()
		for _, child := range children {
			if ctx.Err() != nil && child.Err == nil { // nobody will learn of it
				_ = m.Delete(child.Record.ID)
			}
		}
	}
	var parent Record
	var capture string
	err := m.with(ctx, id, func(_ *sandbox, v view) (err error) {
		if parent = v.Record; v.State == Running {
			capture, err = v.machine.Checkpoint(false)
		} else {
			spawnAll(parent, v.source()) // holding the turn keeps its capture in place
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if capture != "" {
		defer m.opts.Host.Drop(capture)
		spawnAll(parent, blockd.Source{Capture: capture})
	}
	return children, nil
}
