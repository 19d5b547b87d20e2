package sandbox

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"

	"aenv/internal/crash"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/template"
)

// Child is one result of a fork.
type Child struct {
	Record Record
	Err    error
}

// Variation is how one child differs from its seed. Its maps are laid over the seed's.
type Variation struct {
	Metadata map[string]string `json:"metadata,omitempty"`
	Env      map[string]string `json:"env,omitempty"`
	Internet *bool             `json:"internet,omitempty"`
}

func (v Variation) of(seed Seed) Seed {
	seed.Metadata, seed.Env = overlay(seed.Metadata, v.Metadata), overlay(seed.Env, v.Env)
	seed.Egress.Internet = cmp.Or(v.Internet, seed.Egress.Internet)
	return seed
}

func overlay(below, above map[string]string) map[string]string {
	if len(above) == 0 {
		return below
	}
	both := map[string]string{}
	maps.Copy(both, below)
	maps.Copy(both, above)
	return both
}

// ForkOptions say what children to start.
type ForkOptions struct {
	Children []Variation
	Timeout  time.Duration
	// Checkpoint, unless zero, is what they start from in place of the present state.
	Checkpoint int
}

// Fork starts children from one moment of a sandbox, which goes on as it was.
func (m *Manager) Fork(ctx context.Context, id string, options ForkOptions) (_ []Child, err error) {
	defer m.measure("fork", id, time.Now(), &err)
	seed, release, err := m.capture(ctx, id, options)
	defer release()
	if err != nil {
		return nil, err
	}
	crash.At("fork.captured")
	defer crash.At("fork.started")
	return m.spawnAll(ctx, options.Children, seed), nil
}

// capture returns a seed for this node, which serves until release is called.
func (m *Manager) capture(ctx context.Context, id string, options ForkOptions) (seed Seed, release func(), err error) {
	release = func() {}
	err = m.with(ctx, id, func(s *sandbox, v view) (err error) {
		m.note(s, "forking", "children", len(options.Children))
		seed = Seed{
			Settings: v.Settings, Source: v.source(), Secure: v.AccessToken != "", Timeout: options.Timeout,
			Origin: api.Origin{Template: v.Template, SandboxID: id, CheckpointID: options.Checkpoint},
		}
		if v.State == Running {
			seed.Egress.Resolved, seed.Harm = v.machine.Egress().Resolved, cmp.Or(v.machine.DiskFailure(), v.Harm)
		}
		if options.Checkpoint != 0 {
			var c Checkpoint
			c, err = v.checkpoint(options.Checkpoint)
			seed.Source, seed.Model = c.source(), c.Model
		} else if v.State == Running {
			seed.Source.Capture, err = v.machine.Checkpoint(false)
		}
		release = m.hold(seed.Source)
		return err
	})
	return seed, release, err
}

// seedLife is how long a seed's manifest is kept from the collector.
const seedLife = time.Hour

// Seed captures a sandbox for Spawn on any node, and returns once that is durable.
func (m *Manager) Seed(ctx context.Context, id string, options ForkOptions) (Seed, error) {
	seed, release, err := m.capture(ctx, id, options)
	defer release()
	if err == nil && seed.Source.Capture != "" {
		seed.Source.Manifest, err = m.opts.Host.Commit(ctx, seed.Source.Capture)
	}
	if seed.Source.Capture = ""; err == nil {
		name := template.CheckpointDir + "seeds/" + seed.Source.Manifest.Hex()
		_, err = m.opts.Repo.SetName(ctx, repo.Ref{Name: name, Manifest: seed.Source.Manifest, Expires: time.Now().Add(seedLife)})
	}
	return seed, err
}

// Spawn starts children from another node's seed.
func (m *Manager) Spawn(ctx context.Context, seed Seed, each []Variation) (_ []Child, err error) {
	defer m.measure("fork", seed.Origin.SandboxID, time.Now(), &err)
	if !seed.Source.DiskOnly {
		if err := m.opts.Host.CanRestore(seed.Model); err != nil {
			return nil, err
		}
	}
	return m.spawnAll(ctx, each, seed), nil
}

// CreateMany starts sandboxes from one template or snapshot.
func (m *Manager) CreateMany(ctx context.Context, spec Spec, each []Variation) (_ []Child, err error) {
	defer m.measure("fork", "", time.Now(), &err)
	seed, err := m.prepare(ctx, spec)
	if err != nil {
		return nil, err
	}
	return m.spawnAll(ctx, each, seed), nil
}

func (m *Manager) spawnAll(ctx context.Context, each []Variation, seed Seed) []Child {
	children := make([]Child, len(each))
	var starts sync.WaitGroup
	for i := range children {
		starts.Go(func() { children[i].Record, children[i].Err = m.spawn(ctx, each[i].of(seed)) })
	}
	starts.Wait()
	for _, child := range children {
		if ctx.Err() != nil && child.Err == nil { // nobody will learn of it
			_ = m.Delete(child.Record.ID)
		}
	}
	return children
}
