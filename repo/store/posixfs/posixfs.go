// Package posixfs stores objects as files under a directory, on a local or a
// shared file system that has hard links. It takes no locks, so any number of
// processes and nodes may use one directory. Modes follow the umask.
package posixfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"aenv/repo/store"
)

// staleAttempts bounds how often a read starts again because another node
// replaced what it had open.
const staleAttempts = 5

// Store is a store.Store in a directory.
type Store struct {
	root   string
	swept  sync.Once
	anchor string // a file without which the directory is not the store

	// Tests replace these to inject the faults of a shared file system.
	open         func(name string) (*os.File, error)
	link, rename func(from, to string) error
	sync         func(*os.File) error
}

var _ store.Store = (*Store)(nil)

// Open returns the store in dir. It touches nothing: the first write creates
// the directory, and reading needs no permission to write.
func Open(dir string) (*Store, error) {
	if dir == "" {
		return nil, errors.New("no directory given for the store")
	}
	root, err := filepath.Abs(dir)
	if err != nil {
		return nil, fmt.Errorf("locate %s: %w", dir, err)
	}
	return &Store{root: root, open: os.Open, link: os.Link, rename: os.Rename, sync: (*os.File).Sync}, nil
}

// String returns the absolute path of the directory.
func (s *Store) String() string { return s.root }

// Anchor says that the object under key exists for as long as the store does.
// From then on, while it is absent, calls fail rather than take an unmounted
// share for an empty one. It must not overlap with other calls.
func (s *Store) Anchor(key string) { s.anchor = filepath.Join(s.root, key) }

func (s *Store) checkAnchor() error {
	if s.anchor == "" {
		return nil
	}
	if _, err := os.Stat(s.anchor); err != nil {
		return fmt.Errorf("%s has lost %s: is it mounted? (%v)", s.root, filepath.Base(s.anchor), cause(err)) //nolint:errorlint // not an absent object
	}
	return nil
}

// Get implements store.Store.
func (s *Store) Get(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	path, err := s.path(ctx, key)
	if err != nil {
		return nil, err
	}
	if length < 0 {
		return nil, fmt.Errorf("read %s: negative length %d", path, length)
	}
	var data []byte
	err = s.fresh(path, func(f *os.File) (err error) {
		data, err = readRange(f, offset, length)
		return err
	})
	if absent(err) {
		return nil, cmp.Or(s.checkAnchor(), fmt.Errorf("%s: %w", path, store.ErrNotFound))
	}
	return data, err
}

func readRange(f *os.File, offset, length int64) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fs.ErrNotExist
	}
	if offset < 0 {
		offset = max(0, info.Size()+offset)
	}
	data := make([]byte, max(0, min(length, info.Size()-offset)))
	n, err := f.ReadAt(data, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return data[:n], nil
}

// fresh calls read with path open. It starts again when the handle goes stale,
// and believes that path is absent only after revalidating its directories.
func (s *Store) fresh(path string, read func(*os.File) error) error {
	revalidated := false
	for attempt := 1; ; attempt++ {
		f, err := s.open(path)
		if err == nil {
			err = read(f)
			f.Close()
		}
		stale := errors.Is(err, syscall.ESTALE) && attempt < staleAttempts
		if !stale && (!absent(err) || revalidated) {
			return err
		}
		s.revalidate(path)
		revalidated = true
	}
}

// revalidate opens the directories above path, from the root down. An NFS
// client then asks the server about each, and forgets look-ups that are out of
// date. Any failure will show again in the operation that follows.
func (s *Store) revalidate(path string) {
	dirs := s.parents(path)
	for i := len(dirs) - 1; i >= 0; i-- {
		if f, err := s.open(dirs[i]); err == nil {
			f.Close()
		}
	}
}

// parents lists the directories above path, ending with the root.
func (s *Store) parents(path string) []string {
	var dirs []string
	for len(path) > len(s.root) {
		path = filepath.Dir(path)
		dirs = append(dirs, path)
	}
	return dirs
}

// path returns the file of a key, unless the key is invalid or ctx has ended.
func (s *Store) path(ctx context.Context, key string) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	if !validKey(key) {
		return "", fmt.Errorf("invalid key %q: no part may be empty, start with a dot or hold a NUL", key)
	}
	return filepath.Join(s.root, key), nil
}

func validKey(key string) bool {
	for part := range strings.SplitSeq(key, "/") {
		if part == "" || part[0] == '.' || strings.ContainsRune(part, 0) {
			return false
		}
	}
	return true
}

func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}
