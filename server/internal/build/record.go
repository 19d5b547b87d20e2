package build

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"aenv/server/api"
	"aenv/server/internal/template"
	"aenv/server/internal/transcript"
)

const (
	recordVersion = 1
	recordSuffix  = ".json"
	logSuffix     = ".log"
)

// Spec asks for a build.
type Spec struct {
	Template      string
	Tags          []string
	Size, MaxSize template.Size
	MinFreeBytes  int64
}

// Record is what is kept of a build. Its recipe is not, which may hold secrets.
type Record struct {
	Version int
	ID      string
	Spec
	Status           string
	Failure          *api.BuildFailure `json:",omitempty"`
	Created, Updated time.Time
}

// Finished reports whether the build is ready or has failed.
func (r Record) Finished() bool { return r.Status == api.BuildReady || r.Status == api.BuildError }

// build is a record in memory. ID, Spec and Created never change.
type build struct {
	path string // of its files, without a suffix
	// released is set once it has its tags. Service.mu guards it.
	released bool

	mu sync.Mutex
	Record
	recipe  template.Key            // once it has started
	cancel  context.CancelCauseFunc // likewise
	lines   journal                 // until it has finished
	logFile *os.File                // likewise, and nil if it cannot be written
	removed bool
}

func (b *build) record() Record {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.Record
}

// setStatus needs mu. The status changes even if it cannot be stored.
func (b *build) setStatus(status string) error {
	b.Status, b.Updated = status, time.Now().UTC()
	data, err := json.Marshal(b.Record)
	if err != nil || b.removed {
		return err
	}
	f, err := os.OpenFile(b.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), b.path+recordSuffix)
}

func (b *build) logger() logger {
	return func(level, step, message string) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.log(level, step, message)
	}
}

// log needs mu.
func (b *build) log(level, step, message string) {
	if b.Status != api.BuildBuilding {
		return
	}
	if entry, kept := b.lines.add(level, step, message); kept && b.logFile != nil {
		_ = json.NewEncoder(b.logFile).Encode(entry) // a build does not fail for its log
	}
}

// finish ends a build, unless it has ended. A nil failure makes it ready. It needs mu.
func (b *build) finish(failure *api.BuildFailure) error {
	if b.Finished() {
		return nil
	}
	status := api.BuildReady
	if failure != nil {
		status, b.Failure = api.BuildError, &api.BuildFailure{Step: failure.Step, Message: transcript.Clean(failure.Message)}
		first, _, _ := strings.Cut(failure.Message, "\n") // the output is in the log already
		b.log(levelError, failure.Step, "Build failed: "+first)
	}
	if b.logFile != nil {
		b.logFile.Close()
	}
	b.lines, b.logFile = journal{}, nil
	return b.setStatus(status)
}

// remove deletes a build's files, and stops it if it runs.
func (b *build) remove() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.removed = true; b.cancel != nil {
		b.cancel(errDeleted)
	}
	// What stays behind goes with the history.
	_, _ = os.Remove(b.path+recordSuffix), os.Remove(b.path+logSuffix)
}

// load reads the records, and ends the builds that the last process left unfinished.
func (s *Service) load() error {
	entries, err := os.ReadDir(s.opts.Dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		id, suffix, _ := strings.Cut(entry.Name(), ".")
		b := &build{path: filepath.Join(s.opts.Dir, id)}
		if !template.IsBuildID(id) {
			continue
		} else if "."+suffix != recordSuffix {
			if _, err := os.Stat(b.path + recordSuffix); err != nil || "."+suffix != logSuffix {
				_ = os.Remove(b.path + "." + suffix) // left by a crash
			}
			continue
		}
		if err := b.read(id); err != nil {
			s.opts.Host.Log.Warn("skipped the record of a build", "file", b.path+recordSuffix, "error", err)
			continue
		}
		if err := b.finish(&api.BuildFailure{Message: errStopped.Error()}); err != nil {
			return err
		}
		s.builds[b.Template] = append(s.builds[b.Template], b)
	}
	return nil
}

func (b *build) read(id string) error {
	data, err := os.ReadFile(b.path + recordSuffix)
	if err == nil {
		err = json.Unmarshal(data, &b.Record)
	}
	if err == nil && (b.Version != recordVersion || b.ID != id) {
		return fmt.Errorf("it has version %d and ID %q; this release reads version %d", b.Version, b.ID, recordVersion)
	}
	return err
}
