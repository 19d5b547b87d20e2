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
	// A walk reads the inodes of a directory in batches, some at once, since each may wait for a store.
	batch, readers = 256, 16
)

// Scope says which files to visit. They come depth first, by the bytes of their names.
type Scope struct {
	// Path is a directory, which is itself left out, or one file. Empty is the root.
	Path string
	// Shallow leaves out what its subdirectories hold.
	Shallow bool
	// After, if set, is the path with which an earlier visit of the same scope ended.
	After string
}

// List yields files. An error ends it.
func (t *Tree) List(ctx context.Context, scope Scope) iter.Seq2[*File, error] {
	return func(yield func(*File, error) bool) {
		err := walk(ctx, [2]*Tree{t}, scope, func(p pair) error { return goOn(yield(p[0], nil)) })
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
	visit   func(pair) error
	entered [2]map[uint32]bool
	names   [2]int
}

func walk(ctx context.Context, trees [2]*Tree, scope Scope, visit func(pair) error) error {
	w := walker{trees: trees, shallow: scope.Shallow, visit: visit, entered: [2]map[uint32]bool{{}, {}}}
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
	after, within := strings.CutPrefix(scope.After+"/", strings.TrimSuffix(path, "/")+"/")
	if scope.After != "" && !within {
		return fmt.Errorf("%w: %.300q is not below %.300q", ErrInvalid, scope.After, path)
	}
	if scope.After == "" && (top[0] != nil && !top.isDirectory(0) || top[1] != nil && !top.isDirectory(1)) {
		if err := visit(top); err != nil {
			return err
		}
	}
	if scope.After == "" {
		after = ""
	}
	return w.enter(ctx, top, split(after))
}

// entry is a name, and its inode in each tree or zero.
type entry struct {
	name   string
	inodes [2]uint32
}

// enter visits what the directories in a pair hold, after the given relative path.
func (w *walker) enter(ctx context.Context, dirs pair, after []string) error {
	entries, err := w.entries(ctx, dirs)
	if err != nil {
		return err
	}
	if len(after) > 0 {
		entries = slices.DeleteFunc(entries, func(e entry) bool { return e.name < after[0] })
	}
	for part := range slices.Chunk(entries, batch) {
		pairs, err := w.load(ctx, cmp.Or(dirs[0], dirs[1]).Path, part)
		if err != nil {
			return err
		}
		for i, p := range pairs {
			var rest []string
			if len(after) > 0 && part[i].name == after[0] {
				rest = after[1:]
			} else if err := w.visit(p); err != nil {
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

func (w *walker) entries(ctx context.Context, dirs pair) (entries []entry, err error) {
	var names [2][]extfs.Name
	for side, dir := range dirs {
		if !dirs.isDirectory(side) {
			continue
		}
		if w.entered[side][dir.inode.Number] {
			return nil, at(dir.Path, fmt.Errorf("%w: the directory has a second name", ErrFormat))
		}
		w.entered[side][dir.inode.Number] = true
		if names[side], err = dir.tree.fs.Names(ctx, dir.inode); err != nil {
			return nil, at(dir.Path, err)
		}
		if w.names[side] += len(names[side]); w.names[side] > maxNames {
			return nil, fmt.Errorf("%w: there are over %d files; name a directory", ErrLimit, maxNames)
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
				e.inodes[side], names[side] = list[0].Inode, list[1:]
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
						pairs[i][side], err = w.trees[side].file(ctx, path, number)
					}
				}
			}
			return cmp.Or(err, ctx.Err())
		})
	}
	return pairs, loads.Wait()
}
