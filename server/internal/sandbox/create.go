package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"strings"
	"sync"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/crash"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// Spec asks for a new sandbox.
type Spec struct {
	// Settings are taken as they are, but for those that come from the template.
	Settings
	Size template.Size
	// Cold, if set, stands in for Settings.Template.
	Cold    *template.ColdSpec
	Timeout time.Duration
	Secure  bool // whether its daemon asks for a token
	// DefaultExpiry leaves AutoPause to the node.
	DefaultExpiry bool
}

// newID returns 100 random bits as lowercase letters and digits.
func newID() string { return strings.ToLower(rand.Text()[:20]) }

// Create starts a sandbox. If ctx ends first, there is none.
func (m *Manager) Create(ctx context.Context, spec Spec) (Record, error) {
	var t template.Template
	var err error
	if spec.Cold != nil {
		spec.Cold.Size = spec.Size
		t, err = m.opts.Templates.Cold(ctx, *spec.Cold)
	} else {
		t, err = m.opts.Templates.Get(ctx, spec.Template, spec.Size)
	}
	if err != nil {
		m.failed.Add(1)
		return Record{}, err
	}
	settings := spec.Settings
	settings.Template, settings.Model, settings.DiskBytes, settings.Image = t.Name, t.Model, t.DiskBytes, t.Image
	if spec.DefaultExpiry {
		settings.AutoPause = m.opts.AutoPause
	}
	return m.spawn(ctx, settings, birth{blockd.Source{Manifest: t.Manifest}, spec.Secure, spec.Timeout})
}

// birth is what a new sandbox needs beside its settings.
type birth struct {
	source  blockd.Source
	secure  bool
	timeout time.Duration
}

// spawn starts a sandbox with an identity of its own.
func (m *Manager) spawn(ctx context.Context, settings Settings, b birth) (Record, error) {
	if err := m.enter(); err != nil {
		return Record{}, err
	}
	defer m.work.Done()
	m.starting.Add(1)
	defer m.starting.Add(-1)
	r := Record{ID: newID(), Settings: settings, Lifetime: b.timeout}
	ready := m.takeReady(b.source, settings.network())
	if ready != nil {
		r.ID = ready.id
	}
	if b.secure {
		r.AccessToken = rand.Text()
	}
	if r.Ingress.Private {
		r.TrafficToken = rand.Text()
	}

	s := m.newSandbox(r)
	s.ready = ready
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	abandon := context.AfterFunc(ctx, s.cancel)
	r, err := m.start(s, r, b.source, b.timeout)
	if !abandon() && err == nil {
		m.destroy(s)
		err = ctx.Err()
	}
	if err != nil {
		s.cancel()
		m.failed.Add(1)
		return Record{}, err
	}
	m.created.Add(1)
	m.mu.Lock()
	m.sandboxes[r.ID] = s
	m.mu.Unlock()
	return r, nil
}

// start begins a sandbox's next run. Its lifetime counts from the moment it is ready.
func (m *Manager) start(s *sandbox, r Record, source blockd.Source, timeout time.Duration) (Record, error) {
	if source.DiskOnly {
		r.Model = m.opts.Host.Model(r.Model.CPUs, r.Model.MemoryMiB)
	}
	first := r.Run == 0
	vm, err := m.launch(s, &r, machine.Launch{
		Source: source, Model: r.Model, Network: r.network(), Init: r.init(first, source.DiskOnly),
		Urgent: !first, Admitted: r.Parked,
	})
	if err != nil {
		return Record{}, err
	}
	if source.DiskOnly {
		if err := template.RunStart(s.ctx, vm, r.Image, r.AccessToken); err != nil {
			m.noteAt(slog.LevelWarn, s, "cannot run the template's start command", "error", err)
		}
	}
	crash.At("start.answered")
	r.State, r.StartedAt = Running, time.Now().UTC()
	r.EndAt, r.ExpiresAt, r.Parked = r.StartedAt.Add(timeout), time.Time{}, false
	r.Capture, r.Manifest, r.DiskOnly = "", repo.Digest{}, false
	if err = vm.Err(); err == nil { // else a resume would give up its capture for a dead machine
		err = m.update(s, view{r, vm})
	}
	if err != nil {
		vm.Stop()
		return Record{}, err
	}
	m.watch(s, vm)
	m.note(s, "started", "run", r.Run, "template", r.Template, "took", vm.Timing().String())
	return r, nil
}

// launch numbers r's next run, and starts it.
func (m *Manager) launch(s *sandbox, r *Record, l machine.Launch) (*machine.Machine, error) {
	s.runs++
	r.Run = s.runs
	if ready := s.ready; ready != nil {
		s.ready = nil
		if err := ready.machine.Wake(s.ctx, l.Network, l.Init); err == nil || s.ctx.Err() != nil {
			return ready.machine, err
		}
		return m.launch(s, r, l)
	}
	l.Run = r.runName()
	return m.opts.Host.Start(s.ctx, l)
}

// Timing gives the steps of a sandbox's latest start or capture, as a Server-Timing header.
func (m *Manager) Timing(id string) string {
	s, err := m.find(id)
	if err != nil {
		return ""
	}
	return s.timed.Load().String()
}

// init is what a guest must be told. One that is resumed remembers all but its token.
func (r *Record) init(first, boot bool) guest.Init {
	var in guest.Init
	if boot {
		in = template.InitOf(r.Image)
	}
	if in.AccessToken = r.AccessToken; first || boot {
		env := map[string]string{}
		maps.Copy(env, in.Env)
		maps.Copy(env, r.Env)
		env["E2B_SANDBOX"], env["E2B_SANDBOX_ID"], env["E2B_TEMPLATE_ID"] = "true", r.ID, r.Template
		in.Env = env
	}
	return in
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
				children[i].Record, children[i].Err = m.spawn(ctx, parent.Settings, b)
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
	err := m.with(ctx, id, func(s *sandbox, v view) (err error) {
		m.note(s, "forking", "children", count)
		if parent = v.Record; v.State == Running {
			capture, err = v.machine.Checkpoint(false)
			parent.Egress.Resolved, parent.Harm = v.machine.Egress().Resolved, cmp.Or(v.machine.DiskFailure(), v.Harm)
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
		crash.At("fork.captured")
		spawnAll(parent, blockd.Source{Capture: capture})
		crash.At("fork.started")
	}
	return children, nil
}
