package buildcontext

import (
	"archive/tar"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/patternmatcher"

	"aenv/cmd/aenv/internal/tree"
)

// Selection is the sources and the flags of a COPY or an ADD.
type Selection struct {
	Sources   []string // names or globs
	Documents []Document
	Exclude   []string
	Parents   bool                          // sources keep their directories, from a /./ on
	Unpack    bool                          // a tar stands for its contents
	Chmod     func(fs.FileMode) fs.FileMode // may be nil
}

// Document is a file that the Dockerfile spells out.
type Document struct{ Name, Text string }

type selector struct {
	*Context
	Selection
	excluded *patternmatcher.PatternMatcher
	batches  []*Files
}

// Select returns what to copy, in order: each archive by itself, and all that
// comes between archives together.
func (c *Context) Select(selection Selection) (batches []*Files, err error) {
	s := &selector{Context: c, Selection: selection}
	if s.excluded, err = patternmatcher.New(s.Exclude); err != nil {
		return nil, fmt.Errorf("--exclude: %w", err)
	}
	add := s.addMatches
	if s.Parents {
		add = s.addWithParents
	}
	for _, source := range s.Sources {
		if err := add(source); err != nil {
			return nil, err
		}
	}
	for _, d := range s.Documents {
		name := path.Base(d.Name)
		h := &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(d.Text)), ModTime: time.Now()}
		if err := s.batch(name).put(name, entry{header: h, text: d.Text}); err != nil {
			return nil, err
		}
	}
	for _, files := range s.batches {
		if len(s.batches) > 1 {
			files.Source = wholeTar
		}
	}
	return s.batches, nil
}

var escapeGlob = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`).Replace

// batch returns the files that a further source joins. A lone file keeps its
// name as the source, so that the destination may be its new name.
func (s *selector) batch(file string) *Files {
	if n := len(s.batches); n > 0 && s.batches[n-1].archive == "" {
		s.batches[n-1].Source = wholeTar
		return s.batches[n-1]
	}
	files := &Files{Source: escapeGlob(file), entries: map[string]entry{}, chmod: s.Chmod}
	s.batches = append(s.batches, files)
	return files
}

func (s *selector) addMatches(source string) error {
	names, wild, err := s.glob(source)
	for _, name := range names {
		if err := s.add(name); err != nil && (!wild || !errors.Is(err, errAbsent)) {
			return err
		}
	}
	return err
}

func (s *selector) add(name string) error {
	resolved, info, err := s.resolve(name)
	local, base := filepath.Join(s.dir, resolved), path.Base(name)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return s.addBelow(resolved, func(string) bool { return true })
	case matches(s.excluded, base):
		return nil
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a file or a directory", name)
	case s.Unpack && isArchive(local):
		s.batches = append(s.batches, &Files{Source: wholeTar, archive: local, chmod: s.Chmod})
		return nil
	}
	return s.batch(base).putLocal(base, local, info)
}

func (s *selector) addWithParents(source string) error {
	dir, pattern, ok := strings.Cut(source, "/./")
	if !ok {
		dir, pattern = ".", source
	}
	if !strings.ContainsAny(source, "*?[") {
		if _, _, err := s.resolve(inside(source)); err != nil {
			return err
		}
	}
	resolved, _, err := s.resolve(inside(dir))
	if err != nil {
		return err
	}
	pattern = inside(pattern)
	included, err := patternmatcher.New([]string{pattern})
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	return s.addBelow(resolved, func(name string) bool { return pattern == "." || matches(included, name) })
}

// addBelow adds the wanted contents of dir, and the directories that they are in.
func (s *selector) addBelow(dir string, wanted func(name string) bool) error {
	files := s.batch(wholeTar)
	return s.walk(dir, func(name string, info fs.FileInfo) error {
		if !wanted(name) || matches(s.excluded, name) {
			return nil
		}
		for {
			err := files.putLocal(name, filepath.Join(s.dir, dir, name), info)
			if name = path.Dir(name); err != nil || name == "." || files.entries[name].isDir() {
				return err
			}
			if info, err = os.Lstat(filepath.Join(s.dir, dir, name)); err != nil {
				return err
			}
		}
	})
}

func (f *Files) putLocal(name, local string, info fs.FileInfo) error {
	h, err := tree.Header(local, name, info)
	if h == nil || err != nil {
		return err
	}
	return f.put(name, entry{header: h, local: local})
}

func (f *Files) put(name string, e entry) error {
	if old, ok := f.entries[name]; ok && old.isDir() != e.isDir() {
		return fmt.Errorf("%s is a directory in one source and a file in another", name)
	}
	f.entries[name] = e
	return nil
}
