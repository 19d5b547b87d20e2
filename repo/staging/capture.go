package staging

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"

	"aenv/internal/crash"
	"aenv/repo"
)

// capture is one directory of captures/.
type capture struct {
	name string
	dir  string
	// changing is held while entries of dir are made or removed, and never during
	// a sync. It comes before Area.mu.
	changing sync.Mutex

	// Guarded by Area.mu.
	owner    *Lineage // until it is sealed
	reserved int64
	tops     []*Layer // once it is sealed
	about    about
	linked   []*stagedFile // the files that dir has links to
	commit   *commit       // in progress
	dropped  bool          // written under changing too
}

var namePattern = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}$`)

func checkName(name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("%w: capture name %q must be 1 to 128 letters, digits, '.', '_' or '-', without a leading dot",
			repo.ErrInvalid, name)
	}
	return nil
}

// sealed needs a.mu.
func (a *Area) sealed(name string) (*capture, error) {
	c := a.captures[name]
	if c == nil || c.tops == nil || c.dropped {
		return nil, fmt.Errorf("sealed capture %q: %w", name, repo.ErrNotFound)
	}
	return c, nil
}

// Begin reserves room for a capture, or gives ErrFull, and returns an empty
// directory for the files that Seal will take. If the lineage's stack of staged
// files is at its limit, Begin first waits for their upload.
func (l *Lineage) Begin(ctx context.Context, name string, need int64) (string, error) {
	a := l.area
	if err := checkName(name); err != nil {
		return "", err
	}
	if err := l.boundDepth(ctx); err != nil {
		return "", err
	}
	if err := a.reserve(need); err != nil {
		return "", err
	}
	c := &capture{name: name, dir: a.path(capturesDir, name), owner: l, reserved: need}
	c.changing.Lock()
	defer c.changing.Unlock()

	// The directory claims the name: it is removed after its capture is forgotten.
	err := os.Mkdir(c.dir, 0o700)
	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil {
		a.reserved -= need
		if errors.Is(err, fs.ErrExist) {
			return "", fmt.Errorf("%w: capture %q exists", repo.ErrConflict, name)
		}
		return "", classify(err)
	}
	a.captures[name] = c
	return c.dir, nil
}

// Drop removes a capture, sealed or only begun, and cancels its commit unless it
// is shared. Its descendants stay whole. An unknown name is no error.
func (a *Area) Drop(name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	a.mu.Lock()
	c := a.captures[name]
	a.mu.Unlock()
	if c == nil {
		return nil
	}
	return a.drop(c)
}

func (a *Area) drop(c *capture) error {
	c.changing.Lock()
	defer c.changing.Unlock()
	if c.dropped {
		return nil
	}
	// The record goes first, so that a crash leaves no capture with missing files.
	if err := os.Remove(filepath.Join(c.dir, recordName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	crash.At("drop.unrecorded")
	a.mu.Lock()
	c.dropped = true
	if c.commit != nil && !c.about.Shared {
		c.commit.cancel(fmt.Errorf("capture %q was dropped: %w", c.name, repo.ErrNotFound))
	}
	a.forget(c)
	a.unlock()
	return os.RemoveAll(c.dir)
}

// forget releases what a capture holds in memory. It needs a.mu and a.unlock.
func (a *Area) forget(c *capture) {
	delete(a.captures, c.name)
	delete(a.unsaved, c)
	a.reserved -= c.reserved
	a.release(c.tops...)
	a.releaseFiles(c.linked...)
	c.owner, c.reserved, c.tops, c.linked = nil, 0, nil, nil
}
