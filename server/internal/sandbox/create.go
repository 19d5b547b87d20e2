package sandbox

import (
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"strings"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/cluster"
	"aenv/internal/crash"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// Spec asks for a new sandbox.
type Spec struct {
	// Settings are taken as they are, but for those that come from the template.
	Settings
	Size template.Size
	// Cold, if set, stands in for Settings.Template.
	Cold *template.ColdSpec
	// Stored keeps Settings.Template from being taken for an image.
	Stored  bool
	Timeout time.Duration
	Secure  bool // whether its daemon asks for a token
	// DefaultExpiry and DefaultIdle leave AutoPause and IdlePause to the node.
	DefaultExpiry, DefaultIdle bool
}

// newID returns 100 random bits as lowercase letters and digits.
func newID() string { return strings.ToLower(rand.Text()[:20]) }

// newSandboxID ends in its node's slot, by which a gateway finds a sandbox that has no claim.
func newSandboxID(node *cluster.Membership) string {
	if node == nil {
		return newID()
	}
	return newID() + node.Slot
}

// Create starts a sandbox. If ctx ends first, there is none.
func (m *Manager) Create(ctx context.Context, spec Spec) (r Record, err error) {
	defer func(began time.Time) { m.measure("create", r.ID, began, &err) }(time.Now())
	seed, err := m.prepare(ctx, spec)
	if err != nil {
		return Record{}, err
	}
	return m.spawn(ctx, seed)
}

// prepare finds the template, importing and booting it if need be.
func (m *Manager) prepare(ctx context.Context, spec Spec) (_ Seed, err error) {
	var t template.Template
	switch {
	case spec.Cold != nil:
		spec.Cold.Size = spec.Size
		t, err = m.opts.Templates.Cold(ctx, *spec.Cold)
	case spec.Stored:
		t, err = m.opts.Templates.Get(ctx, spec.Template, spec.Size)
	default:
		t, err = m.opts.Templates.GetOrPull(ctx, spec.Template, spec.Size)
	}
	if err != nil {
		m.failed.Add(1)
		return Seed{}, err
	} else if m.draining.Load() {
		return Seed{}, errDraining
	}
	settings := spec.Settings
	settings.Template, settings.Model, settings.DiskBytes, settings.Image = t.Name, t.Model, t.DiskBytes, t.Image
	if spec.DefaultExpiry {
		settings.AutoPause = m.opts.AutoPause
	}
	if spec.DefaultIdle {
		settings.IdlePause = m.opts.IdlePause
	}
	origin := api.Origin{Template: t.Name, SandboxID: t.SandboxID, Snapshot: t.SandboxID != ""}
	return Seed{settings, blockd.Source{Manifest: t.Manifest}, origin, spec.Secure, spec.Timeout}, nil
}

// Seed is what new sandboxes start from.
type Seed struct {
	Settings
	Source  blockd.Source `json:"source"`
	Origin  api.Origin    `json:"origin"`
	Secure  bool          `json:"secure"`
	Timeout time.Duration `json:"timeout"`
}

// spawn starts a sandbox with an identity of its own.
func (m *Manager) spawn(ctx context.Context, seed Seed) (Record, error) {
	if err := m.enter(); err != nil {
		return Record{}, err
	}
	defer m.work.Done()
	m.starting.Add(1)
	defer m.starting.Add(-1)
	r := Record{ID: newSandboxID(m.opts.Cluster), Settings: seed.Settings, Lifetime: seed.Timeout, CreatedAt: time.Now().UTC(), Origin: seed.Origin, AccessToken: rand.Text()}
	ready := m.takeReady(seed.Source, seed.network())
	if ready != nil {
		r.ID, r.AccessToken = ready.id, ready.token
	}
	if !seed.Secure {
		r.AccessToken = ""
	}
	if r.Ingress.Private {
		r.TrafficToken = rand.Text()
	}

	s := m.newSandbox(r)
	s.ready = ready
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	abandon := context.AfterFunc(ctx, s.cancel)
	r, err := m.start(s, r, seed.Source, seed.Timeout)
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
	m.templates.Add(template.SnapshotID(r.Template), true)
	m.mu.Lock()
	m.sandboxes[r.ID] = s
	m.mu.Unlock()
	return r, nil
}

// start begins a sandbox's next run. Its timeout counts from the moment it is ready,
// unless its owner has seen it running all along.
func (m *Manager) start(s *sandbox, r Record, source blockd.Source, timeout time.Duration) (_ Record, err error) {
	saved := r.Saved
	defer func() {
		if v := *s.now.Load(); err != nil && v.Durable() && saved != nil && m.amend(s, v) != nil {
			m.offerAgain(s)
		}
	}()
	if r, err = m.reclaim(s, r); err != nil {
		return Record{}, err
	}
	if source.DiskOnly {
		r.Model = m.opts.Host.Model(r.Model.CPUs, r.Model.MemoryMiB)
	}
	first := r.Run == 0
	vm, err := m.launch(s, &r, machine.Launch{
		Source: source, Model: r.Model, Network: r.network(), Init: r.init(first, source.DiskOnly),
		Urgent: !first, Sole: !first, Admitted: r.Parked, Tethered: r.Saved != nil,
	})
	if err != nil {
		return Record{}, m.classify(s, err)
	}
	if source.DiskOnly {
		if err := template.RunStart(s.ctx, vm, r.Image, r.AccessToken); err != nil {
			m.noteAt(slog.LevelWarn, s, "cannot run the template's start command", "error", err)
		}
	}
	crash.At("start.answered")
	if r.Shown() != Running {
		r.StartedAt = time.Now().UTC()
		r.EndAt = r.StartedAt.Add(timeout)
	}
	r.State, r.ExpiresAt, r.Parked, r.Idle = Running, time.Time{}, false, false
	r.Capture, r.Manifest, r.DiskOnly = "", repo.Digest{}, false
	if err = vm.Err(); err == nil {
		r, err = m.withdraw(s, r, vm)
	}
	if err == nil { // else a resume would give up its capture for a dead machine
		err = m.update(s, view{r, vm})
	}
	if err != nil {
		vm.Stop()
		return Record{}, err
	}
	if m.watch(s, vm); saved != nil && r.Saved == nil {
		m.unsaveLater(r.ID, saved.Manifest)
	}
	m.note(s, "started", "run", r.Run, "template", r.Template, "took", vm.Timing().String())
	return r, nil
}

// launch numbers r's next run, and starts it.
func (m *Manager) launch(s *sandbox, r *Record, l machine.Launch) (*machine.Machine, error) {
	if s.previous != nil {
		<-s.previous.Alive().Done()
		s.previous = nil
	}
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
