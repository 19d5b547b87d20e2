package staging

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func TestRestartKeepsOnlySealedCaptures(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	n.seal(r, "dropped", false, randomPages(1, 0, 4))
	n.seal(r, "sealed", false, randomPages(2, 2, 4))
	require.NoError(t, n.area.Drop("dropped"))
	dir, err := r.Begin(t.Context(), "begun", 0)
	require.NoError(t, err)
	foreign := filepath.Join(n.cfg.Dir, "foreign")
	for _, path := range []string{filepath.Join(dir, "memory"), n.area.UpperPath(), foreign} {
		require.NoError(t, os.WriteFile(path, []byte("data"), 0o600))
	}

	n.crash()
	n.open()
	require.Equal(t, []string{"sealed"}, n.area.Captures())
	n.commit("sealed", r.want)
	require.NoError(t, n.area.Drop("sealed"))
	require.Equal(t, []string{"foreign"}, n.files())
	require.Zero(t, n.stagedBytes())
}

func TestRebootKeepsOnlySyncedCaptures(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	n.seal(r, "synced", false, randomPages(1, 0, 4))
	require.Eventually(t, func() bool {
		data, err := os.ReadFile(n.area.path(capturesDir, "synced", recordName))
		return err == nil && !bytes.Contains(data, []byte(`"boot"`))
	}, patience, poll)
	n.crash() // nothing is synced from here on
	n.seal(r, "unsynced", false, randomPages(2, 0, 4))
	n.seal(r, "torn", false, randomPages(3, 0, 4))
	require.NoError(t, os.Truncate(n.area.path(capturesDir, "torn", recordName), 10))

	n.cfg.Boot = "second"
	n.open()
	require.Equal(t, []string{"synced"}, n.area.Captures())
	require.NoDirExists(t, n.area.path(capturesDir, "unsynced"))
	n.commit("synced", randomPages(1, 0, 4))
}

func TestRestartBetweenTheRecordsOfOneCommit(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	n.seal(r, "parent", false, randomPages(1, 0, 100))
	n.seal(r, "child", false, randomPages(2, 0, 1))
	child, before := n.area.path(capturesDir, "child"), t.TempDir()
	n.area.captures["child"].changing.Lock()
	require.NoError(t, os.CopyFS(before, os.DirFS(child)))
	n.area.captures["child"].changing.Unlock()
	n.commit("parent", randomPages(1, 0, 100))
	require.NoError(t, r.Close())
	require.NoError(t, n.area.Close())
	require.NoError(t, os.RemoveAll(child))
	require.NoError(t, os.CopyFS(child, os.DirFS(before)))

	n.open()
	n.uploaded.Store(0)
	n.commit("child", r.want)
	require.InDelta(t, pageSize, n.uploaded.Load(), 1024)
}

func TestDamagedCaptureIsSetAside(t *testing.T) {
	n := newNode(t)
	good, bad := n.boot(), n.boot()
	n.seal(good, "good", false, randomPages(1, 0, 4))
	n.seal(bad, "bad", false, randomPages(2, 0, 4))
	n.crash()
	require.NoError(t, os.Truncate(n.area.path(filesDir, bad.tops[0].id), 100))
	n.open()
	require.Equal(t, []string{"good"}, n.area.Captures())
	kept, err := filepath.Glob(n.area.path(lostDir, "bad.*", recordName))
	require.NoError(t, err)
	require.Len(t, kept, 1)
}

func TestNewerRecordIsLeftAlone(t *testing.T) {
	n := newNode(t)
	n.crash()
	path := n.area.path(capturesDir, "c", recordName)
	require.NoError(t, os.Mkdir(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(`{"version": 2, "volumes": "other"}`), 0o600))
	_, err := Open(n.cfg, n.repo)
	require.ErrorIs(t, err, repo.ErrVersion)
	require.FileExists(t, path)
}

func TestRecordOfVersion1(t *testing.T) {
	n := newNode(t)
	n.crash()
	dir := n.area.path(capturesDir, "c")
	require.NoError(t, os.Mkdir(dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "F"), randomPages(1, 0, 2).encode(), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "record.json"), []byte(`{"version": 1, "annotations": {"a": "b"},
		"volumes": [{"base": {"name": "memory", "size": 4194304}, "baseID": "B", "files": [{"id": "F", "shared": true}]}]}`), 0o600))
	n.open()
	_, m := n.commit("c", randomPages(1, 0, 2))
	require.Equal(t, map[string]string{"a": "b"}, m.Annotations)
}

func TestBackpressure(t *testing.T) {
	n := newNode(t)
	n.area.cfg.Bytes = 3 << 20
	r := n.boot()
	begin := func(name string, need int64) error {
		_, err := r.Begin(t.Context(), name, need)
		return err
	}
	require.NoError(t, begin("reserved", 2<<20))
	require.ErrorIs(t, begin("c", 2<<20), ErrFull)
	require.NoError(t, n.area.Drop("reserved"))

	upper := n.area.UpperPath()
	require.NoError(t, os.WriteFile(upper, randomPages(1, 0, 512).encode(), 0o600))
	require.ErrorIs(t, begin("c", 2<<20), ErrFull)
	require.NoError(t, os.Truncate(upper, 0))
	require.NoError(t, os.Truncate(upper, 1<<30)) // holes are free

	// What only a run holds is uploaded to make room.
	n.seal(r, "sealed", false, randomPages(1, 0, 512))
	require.NoError(t, n.area.Drop("sealed"))
	require.ErrorIs(t, begin("c", 2<<20), ErrFull)
	require.Eventually(t, func() bool { return begin("c", 2<<20) == nil }, patience, poll)

	n = newNode(t)
	_, err := n.boot().Begin(t.Context(), "c", 1<<60)
	require.ErrorIs(t, err, ErrFull)
	require.ErrorContains(t, err, "MiB free")
}

func TestNames(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	for _, name := range []string{"", "..", "a/b", ".hidden", strings.Repeat("n", 129)} {
		_, err := r.Begin(t.Context(), name, 0)
		require.ErrorIs(t, err, repo.ErrInvalid)
		require.ErrorIs(t, n.area.Drop(name), repo.ErrInvalid)
	}
	_, err := r.Begin(t.Context(), "c", 0)
	require.NoError(t, err)
	_, err = r.Begin(t.Context(), "c", 0)
	require.ErrorIs(t, err, repo.ErrConflict)
	require.ErrorIs(t, n.boot().Seal("c", Seal{}, nil), repo.ErrNotFound, "another run began it")
	_, err = n.area.Commit(t.Context(), "c")
	require.ErrorIs(t, err, repo.ErrNotFound)
	require.NoError(t, r.Close())
	require.NoDirExists(t, n.area.path(capturesDir, "c"))
}
