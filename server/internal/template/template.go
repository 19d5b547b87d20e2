// Package template turns names in the repository into snapshots that start at once.
//
// Any name is a template. One that holds only a disk is booted on first use, and
// the booted machine is kept in the repository for all later sandboxes.
package template

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
)

// Limits of a size.
const (
	MaxCPUs      = 32
	MinMemoryMiB = 128
	MaxMemoryMiB = 256 << 10
)

// Size is a machine's size. A zero field means the template's own.
type Size struct{ CPUs, MemoryMiB int }

// Template is a captured machine.
type Template struct {
	Name      string
	Manifest  repo.Digest
	Model     repo.Machine
	DiskBytes int64
}

// Catalog finds, boots and lists templates. Its methods may run concurrently.
type Catalog struct {
	repo     *repo.Repo
	host     *machine.Host
	defaults Size
	boots    singleflight.Group

	manifests *lru.Cache[repo.Digest, *repo.Manifest] // shared, and never changed
	lastSeen  *lru.Cache[string, repo.Digest]         // what names pointed at; only a guess

	ctx     context.Context // of all boots
	cancel  context.CancelFunc
	booting sync.RWMutex // held for reading by each boot
}

// NewCatalog returns a catalog that boots bare disks at the given size by default.
func NewCatalog(r *repo.Repo, host *machine.Host, defaults Size) *Catalog {
	c := &Catalog{repo: r, host: host, defaults: defaults}
	// These fail only for a size below one.
	c.manifests, _ = lru.New[repo.Digest, *repo.Manifest](remembered)
	c.lastSeen, _ = lru.New[string, repo.Digest](remembered)
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Close gives up the boots in progress.
func (c *Catalog) Close() {
	c.cancel()
	c.booting.Lock()
	defer c.booting.Unlock()
}

// Find returns what a template's name points at.
func (c *Catalog) Find(ctx context.Context, name string) (repo.Ref, error) {
	ref, err := c.repo.Resolve(ctx, name)
	return ref, absent(name, err)
}

// absent tells a client that there is no such template, if that is what err means.
func absent(name string, err error) error {
	switch {
	case errors.Is(err, repo.ErrInvalid):
		return fault.New(fault.ErrNotFound, "template %.300q does not exist: %w", name, err)
	case errors.Is(err, repo.ErrNotFound):
		return fault.New(fault.ErrNotFound, "template %q does not exist", name)
	}
	return err
}

// Get returns the named template, booting it if need be. Callers that ask for
// the same boot share it, and it goes on if they leave.
func (c *Catalog) Get(ctx context.Context, name string, size Size) (Template, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	look := &lookups{catalog: c, ctx: ctx, size: size.or(c.defaults)}
	if last, ok := c.lastSeen.Get(name); ok {
		look.expect(last)
	}
	ref, err := c.Find(ctx, name)
	if err != nil {
		return Template{}, err
	}
	c.lastSeen.Add(name, ref.Manifest)
	look.expect(ref.Manifest)
	m, err := c.manifest(ctx, ref.Manifest)
	if err != nil {
		return Template{}, err
	}
	root, ok := m.Volume(repo.RootVolume)
	if !ok {
		return Template{}, fault.New(fault.ErrInvalid, "template %s has no root disk", name)
	}
	t := Template{Name: ref.Name, Manifest: ref.Manifest, DiskBytes: root.Size}
	if m.Machine != nil {
		t.Model = *m.Machine
		return t, size.Fits(t.Model)
	}
	if m.Image != nil && m.Image.Architecture != "" && m.Image.Architecture != runtime.GOARCH {
		return Template{}, fault.New(fault.ErrInvalid, "template %s is for %s, and this node is %s", name, m.Image.Architecture, runtime.GOARCH)
	}
	t.Model = look.model()
	booted, err := look.booted()
	if errors.Is(err, repo.ErrNotFound) {
		booted, err = c.bootOnce(ctx, t, m.Image)
	}
	if t.Manifest = booted; err != nil {
		return Template{}, fmt.Errorf("boot template %s: %w", name, err)
	}
	return t, nil
}

func (s Size) or(other Size) Size {
	if s.CPUs == 0 {
		s.CPUs = other.CPUs
	}
	if s.MemoryMiB == 0 {
		s.MemoryMiB = other.MemoryMiB
	}
	return s
}

// Fits refuses a size that differs from a captured machine's.
func (s Size) Fits(model repo.Machine) error {
	if have := (Size{model.CPUs, model.MemoryMiB}); s.or(have) != have {
		return fault.New(fault.ErrInvalid, "a captured machine cannot be resized: this one has cpuCount %d and memoryMB %d", have.CPUs, have.MemoryMiB)
	}
	return nil
}

// bootOnce returns the capture of disk.Manifest booted as disk.Model.
func (c *Catalog) bootOnce(ctx context.Context, disk Template, image *repo.Image) (repo.Digest, error) {
	name := c.bootedName(disk.Manifest, disk.Model)
	result := c.boots.DoChan(name, func() (any, error) {
		c.booting.RLock()
		defer c.booting.RUnlock()
		ref, err := c.repo.Resolve(c.ctx, name)
		if !errors.Is(err, repo.ErrNotFound) {
			return ref.Manifest, err
		}
		c.host.Log.Info("booting a template for its first use", "template", disk.Name)
		manifest, err := c.boot(c.ctx, disk, image)
		if err == nil {
			manifest = c.withWorkingSet(c.ctx, disk, manifest)
			_, err = c.repo.SetName(c.ctx, repo.Ref{Name: name, Manifest: manifest, DerivedFrom: disk.Manifest, Labels: map[string]string{labelTemplate: disk.Name}})
		}
		return manifest, err
	})
	select {
	case r := <-result:
		return r.Val.(repo.Digest), r.Err
	case <-ctx.Done():
		return repo.Digest{}, ctx.Err()
	}
}

func (c *Catalog) boot(ctx context.Context, disk Template, image *repo.Image) (repo.Digest, error) {
	m, err := c.host.Start(ctx, machine.Launch{
		Run: "boot." + rand.Text()[:12], Source: blockd.Source{Manifest: disk.Manifest}, Model: disk.Model, Init: imageInit(image),
	})
	if err != nil {
		return repo.Digest{}, err
	}
	defer m.Stop()
	// One command brings the shell into the memory that all sandboxes share. An
	// image in which it fails may still be of use.
	warm, cancel := context.WithTimeout(ctx, c.host.Timeout)
	defer cancel()
	if _, err := m.Run(warm, guest.Command{Script: "true"}); err != nil {
		c.host.Log.Warn("a template cannot run a shell command", "template", disk.Name, "error", err)
	}
	capture, err := m.Checkpoint(m.Flush(warm) == nil)
	if err != nil {
		return repo.Digest{}, err
	}
	defer c.host.Drop(capture)
	m.Stop()
	return c.host.Commit(ctx, capture)
}

// imageInit makes an image's environment the guest's defaults.
func imageInit(image *repo.Image) guest.Init {
	if image == nil {
		return guest.Init{}
	}
	in := guest.Init{Env: map[string]string{}, User: image.User, WorkDir: image.WorkDir}
	for _, pair := range image.Env {
		if name, value, ok := strings.Cut(pair, "="); ok && name != "" {
			in.Env[name] = value
		}
	}
	return in
}
