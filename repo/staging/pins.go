package staging

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"time"

	"aenv/repo"
)

const (
	// ownerFile names this directory's pins, so that a restart takes them over.
	ownerFile = "owner"
	// trimEvery is also how long Hold protects what nothing here refers to yet.
	trimEvery    = time.Minute
	unpinTimeout = 10 * time.Second
)

func (a *Area) openPins() error {
	owner, err := os.ReadFile(a.path(ownerFile))
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(owner) == 0 {
		owner = []byte(newID())
		err = os.WriteFile(a.path(ownerFile), owner, 0o600)
	}
	// A copy of this directory, as in a machine image, must not pass for it.
	host, _ := os.Hostname()
	machine, _ := os.ReadFile("/etc/machine-id")
	a.pins = a.repo.NewKeeper(fmt.Sprintf("%q %q %q %q", owner, host, machine, a.cfg.Dir))
	return err
}

// Hold protects a manifest from garbage collection, for a lineage that is about to
// start from it. From then on, all that lineages and captures build on stays
// protected until they end. It returns repo.ErrNotFound if the manifest is gone.
func (a *Area) Hold(ctx context.Context, manifest repo.Digest) error {
	return a.pins.Hold(ctx, repo.Roots{Manifests: []repo.Digest{manifest}})
}

// inUse returns what the lineages and captures need of the repository.
func (a *Area) inUse() (roots repo.Roots) {
	a.mu.Lock()
	defer a.mu.Unlock()
	add := func(tops []*Layer) {
		for _, top := range tops {
			_, base := top.View(nil)
			roots.Layers = append(roots.Layers, base.Layers...)
		}
	}
	for l := range a.lineages {
		if add(l.tops); l.last == nil && !l.parent.IsZero() {
			roots.Manifests = append(roots.Manifests, l.parent) // its source
		}
	}
	for _, c := range a.captures {
		if add(c.tops); !c.about.Manifest.IsZero() {
			roots.Manifests = append(roots.Manifests, c.about.Manifest)
		}
	}
	return roots
}

func (a *Area) trimPins() {
	for {
		if err := a.pins.Trim(a.ctx, a.inUse); err != nil && a.ctx.Err() == nil {
			slog.Warn("cannot update the pins against garbage collection", "error", err)
		}
		select {
		case <-a.ctx.Done():
			return
		case <-time.After(trimEvery):
		}
	}
}

// closePins keeps what the captures need. After a failure the old pins stay.
func (a *Area) closePins() {
	ctx, cancel := context.WithTimeout(context.Background(), unpinTimeout)
	defer cancel()
	if err := a.pins.Close(ctx, a.inUse()); err != nil {
		slog.Warn("cannot give up the pins against garbage collection", "error", err)
	}
}
