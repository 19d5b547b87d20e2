package posixfs

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strings"

	"aenv/repo/store"
)

// List implements store.Store. It holds the names of one directory per level,
// reads only directories that can hold a match, and stats only what it yields.
func (s *Store) List(ctx context.Context, prefix, after string) iter.Seq2[store.Object, error] {
	return func(yield func(store.Object, error) bool) {
		dir := prefix[:strings.LastIndexByte(prefix, '/')+1]
		if dir != "" && !validKey(dir[:len(dir)-1]) {
			return // no key starts like this
		}
		l := lister{Store: s, prefix: prefix, after: after, yield: yield}
		if err := l.walk(ctx, dir); err != nil && !errors.Is(err, errStopped) {
			yield(store.Object{}, err)
		}
	}
}

var errStopped = errors.New("the caller has seen enough")

type lister struct {
	*Store
	prefix, after string
	yield         func(store.Object, error) bool
}

// walk yields the matches under dir, which is empty or ends in a slash.
func (l *lister) walk(ctx context.Context, dir string) error {
	var keys keyHeap
	err := l.fresh(filepath.Join(l.root, dir), func(f *os.File) (err error) {
		keys, err = l.candidates(ctx, f, dir)
		return err
	})
	if absent(err) {
		return cmp.Or(ctx.Err(), l.checkAnchor())
	}
	heap.Init(&keys)
	for err == nil && len(keys) > 0 {
		if key := heap.Pop(&keys).(string); strings.HasSuffix(key, "/") {
			err = l.walk(ctx, key)
		} else {
			err = l.visit(ctx, key)
		}
	}
	return err
}

// candidates returns the entries of a directory that can match. Directories
// end in a slash, which makes them sort where their keys do.
func (l *lister) candidates(ctx context.Context, f *os.File, dir string) (keys keyHeap, err error) {
	for ctx.Err() == nil {
		entries, err := f.ReadDir(1024)
		if errors.Is(err, io.EOF) {
			return keys, nil
		} else if err != nil {
			return nil, err
		}
		for _, e := range entries {
			key := dir + e.Name()
			if e.Name()[0] == '.' || !strings.HasPrefix(key, l.prefix) {
				continue
			}
			if l.isDir(key, e) {
				if key += "/"; strings.HasPrefix(l.after, key) {
					keys = append(keys, key)
					continue
				}
			}
			if key > l.after {
				keys = append(keys, key)
			}
		}
	}
	return nil, ctx.Err()
}

// isDir follows symbolic links, as Get does.
func (l *lister) isDir(key string, e fs.DirEntry) bool {
	if e.Type()&fs.ModeSymlink == 0 {
		return e.IsDir()
	}
	info, err := os.Stat(filepath.Join(l.root, key))
	return err == nil && info.IsDir()
}

func (l *lister) visit(ctx context.Context, key string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	path := filepath.Join(l.root, key)
	info, err := os.Stat(path)
	if err != nil {
		err = l.fresh(path, func(f *os.File) (err error) {
			info, err = f.Stat()
			return err
		})
	}
	switch {
	case absent(err):
		return l.checkAnchor() // deleted since the directory was read
	case err != nil:
		return err
	case info.Mode().IsRegular() && !l.yield(store.Object{Key: key, Size: info.Size(), Modified: info.ModTime()}, nil):
		return errStopped
	}
	return nil
}

// keyHeap sorts lazily, so that a caller who stops early pays for no more.
type keyHeap []string

func (h keyHeap) Len() int           { return len(h) }
func (h keyHeap) Less(i, j int) bool { return h[i] < h[j] }
func (h keyHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *keyHeap) Push(key any)      { *h = append(*h, key.(string)) }
func (h *keyHeap) Pop() any {
	last := len(*h) - 1
	key := (*h)[last]
	*h = (*h)[:last]
	return key
}
