package posixfs

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo/store"
	"aenv/repo/store/storetest"
)

func newStore(t *testing.T, keys ...string) *Store {
	s, err := Open(filepath.Join(t.TempDir(), "new", "store"))
	require.NoError(t, err)
	for _, key := range keys {
		require.NoError(t, s.Put(t.Context(), key, []byte(key)))
	}
	return s
}

func keys(t *testing.T, s *Store, prefix string) (keys []string) {
	for o, err := range s.List(t.Context(), prefix, "") {
		require.NoError(t, err)
		keys = append(keys, o.Key)
	}
	return keys
}

// tree lists everything under the root.
func tree(t *testing.T, s *Store) (paths []string) {
	require.NoError(t, fs.WalkDir(os.DirFS(s.root), ".", func(path string, _ fs.DirEntry, err error) error {
		paths = append(paths, path)
		return err
	}))
	return paths[1:]
}

func TestConformance(t *testing.T) {
	storetest.Run(t, func(t *testing.T) store.Store { return newStore(t) })
}

func TestOnlyWritesCreateTheDirectory(t *testing.T) {
	s := newStore(t)
	_, err := s.Get(t.Context(), "a", 0, 1)
	require.ErrorIs(t, err, store.ErrNotFound)
	require.Empty(t, keys(t, s, ""))
	require.NoError(t, s.Delete(t.Context(), "a"))
	require.NoDirExists(t, filepath.Dir(s.root))
}

func TestDataThenEveryParentIsSynced(t *testing.T) {
	s := newStore(t)
	var synced []string
	s.sync = func(f *os.File) error {
		name, err := filepath.Rel(s.root, f.Name())
		if filepath.Dir(name) == tempDir {
			name = "data"
			require.NoFileExists(t, filepath.Join(s.root, "a/b/c"))
		}
		synced = append(synced, name)
		return err
	}
	require.NoError(t, s.Create(t.Context(), "a/b/c", nil))
	require.Equal(t, []string{"../..", "..", ".", "data", "a/b", "a", "."}, synced)
}

func TestFailedWriteLeavesNothing(t *testing.T) {
	s := newStore(t, "a")
	s.sync = func(*os.File) error { return syscall.ENOSPC }
	require.ErrorIs(t, s.Put(t.Context(), "a", []byte("new")), syscall.ENOSPC)
	require.ErrorIs(t, s.Create(t.Context(), "b", nil), syscall.ENOSPC)
	require.Equal(t, []string{tempDir, "a"}, tree(t, s))
	data, err := s.Get(t.Context(), "a", 0, 9)
	require.NoError(t, err)
	require.Equal(t, "a", string(data))
}

func TestRetransmittedRequestsSucceed(t *testing.T) {
	s := newStore(t, "a")
	twice := func(op func(from, to string) error) func(from, to string) error {
		return func(from, to string) error {
			_ = op(from, to)
			return op(from, to)
		}
	}
	s.link, s.rename = twice(os.Link), twice(os.Rename)
	require.NoError(t, s.Put(t.Context(), "a", nil))
	require.NoError(t, s.Create(t.Context(), "b", nil))
	require.ErrorIs(t, s.Create(t.Context(), "b", nil), store.ErrExists)
}

func TestAbsenceIsRevalidated(t *testing.T) {
	s := newStore(t, "a/b/c")
	for _, read := range []func(){
		func() { require.Equal(t, []string{"a/b/c"}, keys(t, s, "a/b/")) },
		func() {
			_, err := s.Get(t.Context(), "a/b/c", 0, 1)
			require.NoError(t, err)
		},
	} {
		// As on an NFS client that remembers "a" as absent until the root is opened.
		remembered := true
		s.open = func(name string) (*os.File, error) {
			if remembered = remembered && name != s.root; remembered {
				return nil, syscall.ENOENT
			}
			return os.Open(name)
		}
		read()
	}
}

func TestStaleHandles(t *testing.T) {
	s := newStore(t, "a")
	failures := 2
	s.open = func(name string) (*os.File, error) {
		if name != s.root && failures > 0 {
			failures--
			return nil, syscall.ESTALE
		}
		return os.Open(name)
	}
	_, err := s.Get(t.Context(), "a", 0, 1)
	require.NoError(t, err)
	failures = staleAttempts
	_, err = s.Get(t.Context(), "a", 0, 1)
	require.ErrorIs(t, err, syscall.ESTALE)
	require.NotErrorIs(t, err, store.ErrNotFound)
}

func TestListIgnoresDotFiles(t *testing.T) {
	s := newStore(t, "a/b")
	for _, name := range []string{"a/.nfs0001", ".DS_Store", tempDir + "/x"} {
		require.NoError(t, os.WriteFile(filepath.Join(s.root, name), nil, 0o666))
	}
	require.Equal(t, []string{"a/b"}, keys(t, s, ""))
	require.Empty(t, keys(t, s, tempDir+"/"))
}

func TestListReadsOnlyWhatItNeeds(t *testing.T) {
	s := newStore(t, "m/1", "n/a/1", "n/b/1", "n/b/2", "n/c/1")
	var opened []string
	s.open = func(name string) (*os.File, error) {
		opened = append(opened, name[len(s.root):])
		return os.Open(name)
	}
	for o, err := range s.List(t.Context(), "n/", "n/b/1") {
		require.NoError(t, err)
		require.Equal(t, "n/b/2", o.Key)
		break
	}
	require.Equal(t, []string{"/n", "/n/b"}, opened)
}

func TestDeleteRemovesEmptiedDirectories(t *testing.T) {
	s := newStore(t, "a/b/c/d", "a/e")
	require.NoError(t, s.Delete(t.Context(), "a/b/c/d"))
	require.Equal(t, []string{tempDir, "a", "a/e"}, tree(t, s))
}

func TestDirectoryInTheWay(t *testing.T) {
	s := newStore(t, "a/b")
	require.NoError(t, os.Mkdir(filepath.Join(s.root, "left"), 0o777))
	require.NoError(t, s.Create(t.Context(), "left", nil))
	require.ErrorContains(t, s.Create(t.Context(), "a", nil), "directory of other keys")
}

func TestModesFollowTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o007))
	s := newStore(t, "a/b")
	for name, want := range map[string]fs.FileMode{".": 0o770, tempDir: 0o770, "a": 0o770, "a/b": 0o660} {
		info, err := os.Stat(filepath.Join(s.root, name))
		require.NoError(t, err)
		require.Equal(t, want, info.Mode().Perm(), name)
	}
}

func TestFirstWriteSweepsDeadWritersFiles(t *testing.T) {
	s := newStore(t)
	require.NoError(t, os.MkdirAll(filepath.Join(s.root, tempDir), 0o777))
	for name, age := range map[string]time.Duration{"dead": 2 * tempAge, "live": tempAge / 2} {
		path := filepath.Join(s.root, tempDir, name)
		require.NoError(t, os.WriteFile(path, nil, 0o666))
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-age)))
	}
	require.NoError(t, s.Put(t.Context(), "a", nil))
	require.Equal(t, []string{tempDir, tempDir + "/live", "a"}, tree(t, s))
}
