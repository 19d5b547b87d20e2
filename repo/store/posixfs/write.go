package posixfs

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"aenv/repo/store"
)

const (
	// tempDir holds every file that is still being written.
	tempDir = ".tmp"
	// tempAge is the age at which a temporary file counts as a dead writer's.
	// Removing a live writer's only fails that write.
	tempAge = 24 * time.Hour
	// placeAttempts bounds how often a writer makes its directories again
	// because a Delete removed them while they were empty.
	placeAttempts = 1000
	// minCold is the least that is worth dropping from the page cache.
	minCold = 1 << 20
)

// Put implements store.Store.
func (s *Store) Put(ctx context.Context, key string, data []byte) error {
	return s.write(ctx, key, data, s.rename)
}

// Create implements store.Store.
func (s *Store) Create(ctx context.Context, key string, data []byte) error {
	return s.write(ctx, key, data, s.link)
}

func (s *Store) write(ctx context.Context, key string, data []byte, publish func(from, to string) error) error {
	path, err := s.path(ctx, key)
	if err != nil {
		return err
	}
	if err := s.checkAnchor(); err != nil {
		return err
	}
	temp := filepath.Join(s.root, tempDir, rand.Text())
	defer os.Remove(temp)
	info, err := s.writeTemp(temp, data, store.IsCold(ctx))
	if err != nil {
		return fmt.Errorf("write %s: %w", path, cause(err))
	}
	s.swept.Do(func() { s.sweep(info.ModTime().Add(-tempAge)) })

	placed := s.place(temp, path, info, publish)
	if placed != nil && !errors.Is(placed, store.ErrExists) {
		return fmt.Errorf("write %s: %w", path, cause(placed))
	}
	// Another writer may have made a parent, or the object itself, and not yet
	// synced it. This caller is about to rely on both.
	if err := cmp.Or(s.syncDirs(s.parents(path)...), s.checkAnchor()); err != nil {
		return err
	}
	if placed != nil {
		return fmt.Errorf("%s: %w", path, placed)
	}
	return nil
}

func (s *Store) writeTemp(temp string, data []byte, cold bool) (fs.FileInfo, error) {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_EXCL
	f, err := os.OpenFile(temp, flags, 0o666)
	if errors.Is(err, fs.ErrNotExist) {
		if err := s.makeDurableDir(filepath.Dir(temp)); err != nil {
			return nil, err
		}
		f, err = os.OpenFile(temp, flags, 0o666)
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if _, err := f.Write(data); err != nil {
		return nil, err
	}
	if err := s.sync(f); err != nil {
		return nil, err
	}
	if cold && len(data) >= minCold {
		uncache(f)
	}
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	return info, f.Close() // NFS can report a full disk as late as this
}

// place gives the temporary file its final name.
func (s *Store) place(temp, path string, ours fs.FileInfo, publish func(from, to string) error) (err error) {
	for range placeAttempts {
		if err = publish(temp, path); err == nil {
			return nil
		}
		s.revalidate(path)
		found, statErr := os.Lstat(path)
		switch {
		case statErr == nil && os.SameFile(ours, found):
			return nil // a retransmitted request failed because the first one worked
		case statErr == nil && found.IsDir():
			if syscall.Rmdir(path) != nil {
				return errors.New("the key is a directory of other keys")
			}
		case errors.Is(err, fs.ErrExist):
			return store.ErrExists
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ESTALE):
			if _, err := os.Lstat(temp); err != nil {
				return fmt.Errorf("temporary file lost: %w", cause(err))
			}
			if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil && !raced(err) {
				return err
			}
		case errors.Is(err, syscall.EPERM), errors.Is(err, errors.ErrUnsupported):
			return fmt.Errorf("%w (the file system must allow hard links and renames)", cause(err))
		default:
			return err
		}
	}
	return err
}

// raced reports whether making a directory failed only because others were
// making and removing it too.
func raced(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrExist) || errors.Is(err, syscall.ESTALE)
}

func (s *Store) makeDurableDir(dir string) error {
	err := os.Mkdir(dir, 0o777)
	if parent := filepath.Dir(dir); errors.Is(err, fs.ErrNotExist) && parent != dir {
		if err := s.makeDurableDir(parent); err != nil {
			return err
		}
		err = os.Mkdir(dir, 0o777)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return s.syncDirs(filepath.Dir(dir))
}

// syncDirs passes over a directory that a Delete has removed since, and over
// file systems that cannot sync directories.
func (s *Store) syncDirs(dirs ...string) error {
	for _, dir := range dirs {
		f, err := s.open(dir)
		if err == nil {
			err = s.sync(f)
			f.Close()
		}
		gone := absent(err) || errors.Is(err, syscall.ESTALE)
		unsupported := errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported)
		if err != nil && !gone && !unsupported {
			return err
		}
	}
	return nil
}

// sweep removes the temporary files last written before cutoff, which is on
// the file system's clock. What it cannot remove is left for the next writer.
func (s *Store) sweep(cutoff time.Time) {
	dir := filepath.Join(s.root, tempDir)
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if info, err := e.Info(); err == nil && e.Name()[0] != '.' && info.ModTime().Before(cutoff) {
			os.Remove(filepath.Join(dir, e.Name()))
		}
	}
}

// Delete implements store.Store. It also removes the directories that it
// leaves empty; a writer that needed one makes it again.
func (s *Store) Delete(ctx context.Context, key string) error {
	path, err := s.path(ctx, key)
	if err != nil {
		return err
	}
	err = os.Remove(path)
	if absent(err) || errors.Is(err, syscall.ESTALE) {
		s.revalidate(path)
		err = os.Remove(path)
	}
	if err != nil && !absent(err) {
		if info, statErr := os.Lstat(path); statErr != nil || !info.IsDir() {
			return fmt.Errorf("delete %s: %w", path, cause(err))
		}
	}
	dirs := s.parents(path)
	if err := s.syncDirs(dirs[0]); err != nil {
		return err
	}
	removeEmpty(dirs[:len(dirs)-1])
	return nil
}

// removeEmpty removes directories in turn, up to the first that is in use.
func removeEmpty(dirs []string) {
	for _, dir := range dirs {
		if syscall.Rmdir(dir) != nil {
			return
		}
	}
}

// cause strips the path from an error, since that of a temporary file tells the user nothing.
func cause(err error) error {
	switch e := err.(type) { //nolint:errorlint // only the outermost error is stripped
	case *fs.PathError:
		return e.Err
	case *os.LinkError:
		return e.Err
	}
	return err
}
