package staging

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"aenv/internal/crash"
)

const (
	// syncDelay keeps a sync out of the way of a resume that follows at once, and
	// spares it altogether when the commit is quick.
	syncDelay  = 2 * time.Second
	retryDelay = 30 * time.Second
)

// saveAt has the keeper save a capture by the given time. It needs a.mu.
func (a *Area) saveAt(c *capture, when time.Time) {
	if due, ok := a.unsaved[c]; c.dropped || (ok && due.Before(when)) {
		return
	}
	a.unsaved[c] = when
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// keep is the keeper, which syncs captures and unlinks their committed files.
func (a *Area) keep() {
	for {
		if err := a.saveDue(time.Now()); err != nil {
			slog.Error("cannot sync staging", "error", err)
		}
		wait := time.Hour
		a.mu.Lock()
		for _, due := range a.unsaved {
			wait = min(wait, time.Until(due))
		}
		a.mu.Unlock()
		select {
		case <-a.ctx.Done():
			return
		case <-a.wake:
		case <-time.After(wait):
		}
	}
}

func (a *Area) saveDue(now time.Time) error {
	a.mu.Lock()
	var due []*capture
	for c, when := range a.unsaved {
		if !when.After(now) {
			due = append(due, c)
			delete(a.unsaved, c)
		}
	}
	a.mu.Unlock()

	var failed error
	for _, c := range due {
		if err := a.save(c); err != nil {
			a.mu.Lock()
			if !c.dropped {
				failed = errors.Join(failed, fmt.Errorf("capture %q: %w", c.name, err))
				a.saveAt(c, time.Now().Add(retryDelay))
			}
			a.mu.Unlock()
		}
	}
	return failed
}

// save makes a capture durable in its present form. Each step is synced before
// the next relies on it: the files, then the record, then the removal of the
// files that the record no longer names.
func (a *Area) save(c *capture) error {
	a.mu.Lock()
	rec, files := newRecord(c.about, c.tops), stagedFiles(c.tops...)
	a.mu.Unlock()

	for _, f := range files {
		if err := f.sync(c.dir); err != nil {
			return err
		}
	}
	if err := c.change(func() error { return rec.writeDraft(c.dir) }); err != nil {
		return err
	}
	if err := syncPaths(filepath.Join(c.dir, draftName), c.dir, a.path(capturesDir)); err != nil {
		return err
	}
	crash.At("sync.drafted")
	if err := c.change(func() error { return publishDraft(c.dir) }); err != nil {
		return err
	}
	if err := syncPaths(c.dir); err != nil {
		return err
	}
	crash.At("sync.recorded")
	return c.change(func() error { return a.prune(c, files) })
}

// change runs do unless the capture has been dropped.
func (c *capture) change(do func() error) error {
	c.changing.Lock()
	defer c.changing.Unlock()
	if c.dropped {
		return errors.New("dropped")
	}
	return do()
}

// prune removes all from a capture's directory but its record and the given files.
func (a *Area) prune(c *capture, keep []*stagedFile) error {
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == recordName || slices.ContainsFunc(keep, func(f *stagedFile) bool { return f.id == name }) {
			continue
		}
		if err := os.RemoveAll(filepath.Join(c.dir, name)); err != nil {
			return err
		}
	}
	a.mu.Lock()
	defer a.unlock()
	retainFiles(keep)
	a.releaseFiles(c.linked...)
	c.linked = keep
	return nil
}

// sync syncs the file through its link in dir.
func (f *stagedFile) sync(dir string) error {
	if f.synced {
		return f.syncErr
	}
	file, err := os.Open(filepath.Join(dir, f.id))
	if err != nil {
		return err
	}
	defer file.Close()
	f.synced, f.syncErr = true, file.Sync()
	return f.syncErr
}

func syncPaths(paths ...string) error {
	for _, path := range paths {
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		if err := errors.Join(f.Sync(), f.Close()); err != nil {
			return err
		}
	}
	return nil
}
