// Package buildcontext chooses and packs the local files of a build, by Docker's rules.
package buildcontext

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"aenv/internal/textfile"
)

// Context is a directory, less what its ignore file names. Nothing outside it is read.
type Context struct {
	shown, dir string
	ignoreFile string
	ignored    *patternmatcher.PatternMatcher
}

// Open reads DOCKERFILE.dockerignore, or else dir's .dockerignore.
func Open(dir, dockerfile string) (*Context, error) {
	absolute, err := filepath.Abs(dir)
	if err == nil {
		absolute, err = filepath.EvalSymlinks(absolute + "/.")
	}
	if err != nil {
		return nil, fmt.Errorf("the context %s: %w", dir, err)
	}
	c := &Context{shown: dir, dir: absolute}
	var text string
	for _, c.ignoreFile = range []string{dockerfile + ".dockerignore", filepath.Join(dir, ".dockerignore")} {
		if text, err = textfile.Read(c.ignoreFile); err == nil {
			break
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	patterns, err := ignorefile.ReadAll(strings.NewReader(text))
	if err == nil {
		c.ignored, err = patternmatcher.New(patterns)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.ignoreFile, err)
	}
	return c, nil
}

// errAbsent is the error of a source that does not exist or is ignored.
var errAbsent = errors.New("not in the context")

// glob returns the context's names that match a pattern, ignored or not.
func (c *Context) glob(pattern string) (names []string, wild bool, err error) {
	pattern = inside(pattern)
	if !strings.ContainsAny(pattern, "*?[") {
		return []string{pattern}, false, nil
	}
	if names, err = fs.Glob(os.DirFS(c.dir), pattern); err != nil {
		err = fmt.Errorf("%s: %w", pattern, err)
	}
	return names, true, err
}

// inside reads a path as if the context were the root.
func inside(name string) string { return path.Join(".", path.Clean("/"+name)) }

// resolve follows the links in a name, as long as they stay in the context.
func (c *Context) resolve(name string) (string, fs.FileInfo, error) {
	local, err := filepath.EvalSymlinks(filepath.Join(c.dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil, fmt.Errorf("%s is %w, %s", name, errAbsent, c.shown)
	} else if err != nil {
		return "", nil, err
	}
	resolved, err := filepath.Rel(c.dir, local)
	if err != nil || !filepath.IsLocal(resolved) {
		return "", nil, fmt.Errorf("%s is a link that leads out of the context, %s", name, c.shown)
	}
	info, err := os.Lstat(local)
	if err != nil {
		return "", nil, err
	}
	if c.ignores(name) || c.ignores(resolved) {
		found := false
		if info.IsDir() {
			err = c.walk(resolved, func(string, fs.FileInfo) error {
				found = true
				return fs.SkipAll
			})
		}
		if !found || err != nil || resolved != name {
			return "", nil, fmt.Errorf("%s is %w: %s leaves it out", name, errAbsent, c.ignoreFile)
		}
	}
	return resolved, info, nil
}

func (c *Context) ignores(name string) bool { return matches(c.ignored, name) }

func matches(patterns *patternmatcher.PatternMatcher, name string) bool {
	matched, err := patterns.MatchesOrParentMatches(name)
	return name != "." && (matched || err != nil)
}

// walk visits what lies below dir and is not ignored, by its name below dir. It follows no links.
func (c *Context) walk(dir string, visit func(below string, info fs.FileInfo) error) error {
	top := filepath.Join(c.dir, dir)
	return filepath.WalkDir(top, func(local string, entry fs.DirEntry, err error) error {
		if err != nil || local == top {
			return err
		}
		below := strings.TrimPrefix(local[len(top):], "/")
		if name := path.Join(dir, below); c.ignores(name) {
			if entry.IsDir() && !c.mayExcept(name) {
				return fs.SkipDir
			}
			return nil
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		return visit(below, info)
	})
}

// mayExcept reports whether a ! pattern could match something below an ignored directory.
func (c *Context) mayExcept(dir string) bool {
	for _, pattern := range c.ignored.Patterns() {
		fixed := pattern.String()
		if wild := strings.IndexAny(fixed, `*?[\`); wild >= 0 {
			if fixed = fixed[:wild]; pattern.Exclusion() && strings.HasPrefix(dir, fixed) {
				return true
			}
		}
		if pattern.Exclusion() && strings.HasPrefix(fixed, dir+"/") {
			return true
		}
	}
	return false
}
