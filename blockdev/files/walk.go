package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"aenv/blockdev/internal/extfs"
)

const (
	// maxNames bounds the names that one walk meets in one tree.
	maxNames = 1 << 22
	// maxHeld bounds the names and paths that it has in memory.
	maxHeld = 128 << 20
	// A walk reads the inodes of a directory in batches, some at once, since each may wait for a store.
	batch, readers = 256, 16
)

// Scope says which files to visit. They come depth first, by the bytes of their names.
type Scope struct {
	// Path is a directory, which a List itself leaves out, or one file. Empty is the root.
	Path string
	// Shallow leaves out what its subdirectories hold.
	Shallow bool
	// GitIgnore leaves out the files below Path that git would ignore: by the .gitignore files and
	// .git/info/exclude of the later tree, unless git's index in either tree has them.
	GitIgnore bool
	// After, if set, is the path with which an earlier visit of the same scope ended.
	After string
}

// List yields files. An error ends it.
func (t *Tree) List(ctx context.Context, scope Scope) iter.Seq2[*File, error] {
	return func(yield func(*File, error) bool) {
		err := walk(ctx, [2]*Tree{t}, scope, func(p pair, _ string) error { return goOn(yield(p[0], nil)) })
		if err != nil && !errors.Is(err, errStop) {
			yield(nil, err)
		}
	}
}

var errStop = errors.New("stopped by the caller")

func goOn(wanted bool) error {
	if wanted {
		return nil
	}
	return errStop
}

// pair is what two trees have at one path. One may be nil.
type pair [2]*File

func (p pair) isDirectory(side int) bool { return p[side] != nil && p[side].Type == Directory }

// walker goes through two trees in step.
type walker struct {
	trees   [2]*Tree
	shallow bool
	ignorer *ignorer // may be nil
	// visit is also given base, the directory that holds all that is visited.
	visit   func(pair, string) error
	base    string
	entered [2]map[uint32]bool
	names   [2]int
	held    int
}

func walk(ctx context.Context, trees [2]*Tree, scope Scope, visit func(pair, string) error) error {
	w := walker{trees: trees, shallow: scope.Shallow, visit: visit, entered: [2]map[uint32]bool{{}, {}}}
	if scope.GitIgnore {
		w.ignorer = &ignorer{trees: slices.DeleteFunc(slices.Clone(trees[:]), func(t *Tree) bool { return t == nil }), repositories: map[string]*repository{}}
	}
	var top pair
	var absent error
	for side, t := range trees {
		if t == nil {
			continue
		}
		var err error
		if top[side], err = t.find(ctx, scope.Path, strings.HasSuffix(scope.Path, "/")); errors.Is(err, fs.ErrNotExist) {
			absent = err
		} else if err != nil {
			return err
		}
	}
	if top == (pair{}) {
		return absent
	}
	path := cmp.Or(top[0], top[1]).Path
	w.base = path
	after, within := strings.CutPrefix(scope.After+"/", strings.TrimSuffix(path, "/")+"/")
	if scope.After != "" && !within {
		return fmt.Errorf("%w: %.300q is not below %.300q", ErrInvalid, scope.After, path)
	}
	if top[0] != nil && !top.isDirectory(0) || top[1] != nil && !top.isDirectory(1) {
		w.base = path[:strings.LastIndexByte(path, '/')]
	}
	if scope.After == "" {
		if after = ""; trees[1] != nil || !top.isDirectory(0) {
			if err := visit(top, w.base); err != nil {
				return err
			}
		}
	}
	return w.enter(ctx, top, split(after))
}

// entry is a name, and its inode in each tree or zero.
type entry struct {
	name   string
	inodes [2]uint32
	// parents are those of a File.
	parents [2]uint32
}

// enter visits what the directories in a pair hold, after the given relative path.
func (w *walker) enter(ctx context.Context, dirs pair, after []string) error {
	defer func(held int) { w.held = held }(w.held)
	entries, err := w.entries(ctx, dirs)
	if err != nil {
		return err
	}
	if len(after) > 0 {
		entries = slices.DeleteFunc(entries, func(e entry) bool { return e.name < after[0] })
	}
	held := w.held
	for part := range slices.Chunk(entries, batch) {
		path := cmp.Or(dirs[0], dirs[1]).Path
		pairs, err := w.load(ctx, path, part)
		if err != nil {
			return err
		}
		if w.held = held + cost(pairs); w.held > maxHeld {
			return at(path, fmt.Errorf("%w: the names and paths down to here come to over %d MiB", ErrLimit, maxHeld>>20))
		}
		for i, p := range pairs {
			if ignored, err := w.ignores(ctx, p); err != nil {
				return err
			} else if ignored {
				continue
			}
			var rest []string
			if len(after) > 0 && part[i].name == after[0] {
				rest = after[1:]
			} else if err := w.visit(p, w.base); err != nil {
				return err
			}
			if !w.shallow {
				if err := w.enter(ctx, p, rest); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (w *walker) ignores(ctx context.Context, p pair) (bool, error) {
	if w.ignorer == nil {
		return false, nil
	}
	return w.ignorer.ignores(ctx, cmp.Or(p[1], p[0]))
}

func cost(pairs []pair) (bytes int) {
	for _, p := range pairs {
		for _, f := range p {
			if f != nil {
				bytes += 256 + len(f.Path) + len(f.Target)
			}
		}
	}
	return bytes
}

// list reads a directory. It refuses one with a second name, however the walk is cut
// into pages, since a few of those make a tree without end.
func (w *walker) list(ctx context.Context, side int, dir *File) (*extfs.Directory, error) {
	d, err := dir.tree.fs.Directory(ctx, dir.inode)
	if err != nil {
		return nil, at(dir.Path, err)
	}
	if entered := w.entered[side]; entered[dir.inode.Number] || len(entered) > 0 && (dir.parent == 0 || d.Parent != dir.parent) {
		return nil, at(dir.Path, fmt.Errorf("%w: the directory has a second name", ErrFormat))
	}
	w.entered[side][dir.inode.Number], w.held = true, w.held+d.Cost
	if w.names[side] += len(d.Names); w.names[side] > maxNames {
		return nil, fmt.Errorf("%w: there are over %d files; name a directory", ErrLimit, maxNames)
	}
	return d, nil
}

func (w *walker) entries(ctx context.Context, dirs pair) (entries []entry, err error) {
	var names [2][]extfs.Name
	links := [2]map[uint32]int{}
	for side, dir := range dirs {
		if !dirs.isDirectory(side) {
			continue
		}
		d, err := w.list(ctx, side, dir)
		if err != nil {
			return nil, err
		}
		names[side], links[side] = d.Names, map[uint32]int{}
		for _, n := range d.Names {
			links[side][n.Inode]++
		}
	}
	for len(names[0])+len(names[1]) > 0 {
		var e entry
		for _, list := range names {
			if len(list) > 0 && (e.name == "" || list[0].Name < e.name) {
				e.name = list[0].Name
			}
		}
		for side, list := range names {
			if len(list) > 0 && list[0].Name == e.name {
				if e.inodes[side], names[side] = list[0].Inode, list[1:]; links[side][list[0].Inode] == 1 {
					e.parents[side] = dirs[side].inode.Number
				}
			}
		}
		entries = append(entries, e)
	}
	return entries, nil
}

func (w *walker) load(ctx context.Context, dir string, entries []entry) ([]pair, error) {
	pairs := make([]pair, len(entries))
	var loads errgroup.Group
	for reader := range min(readers, len(entries)) {
		loads.Go(func() (err error) {
			for i := reader; i < len(entries) && err == nil; i += readers {
				path := strings.TrimSuffix(dir, "/") + "/" + entries[i].name
				if len(path) > extfs.MaxPath {
					return at(path, fmt.Errorf("%w: a path has over %d bytes", ErrLimit, extfs.MaxPath))
				}
				for side, number := range entries[i].inodes {
					if number != 0 && err == nil {
						if pairs[i][side], err = w.trees[side].file(ctx, path, number); err == nil {
							pairs[i][side].parent = entries[i].parents[side]
						}
					}
				}
			}
			return cmp.Or(err, ctx.Err())
		})
	}
	return pairs, loads.Wait()
}
