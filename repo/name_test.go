package repo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo/store"
	"aenv/repo/store/posixfs"
)

func newDirRepo(t *testing.T) *Repo { return must(Init(t.Context(), must(posixfs.Open(t.TempDir())))) }

func listNames(t *testing.T, r *Repo, prefix, after string) (names []string) {
	for ref, err := range r.Names(t.Context(), prefix, after) {
		require.NoError(t, err)
		names = append(names, ref.Name)
	}
	return names
}

func TestNamesListByPrefixAndPage(t *testing.T) {
	r := newDirRepo(t)
	manifest := mustPublish(t, r, "gone", []byte("x")).Manifest
	require.NoError(t, r.DeleteName(t.Context(), "gone"))
	names := []string{
		"a", "A", "a/b", "a/b/c", "ab", "aB", "abc", "abcd", "abc/d", "a..", "base", "base-2", "base:v1", "_",
		"host.example:5000/Team/task@sha256:ab", strings.Repeat("n", maxName), strings.Repeat("N", maxName/2),
	}
	for _, name := range names {
		must(r.SetName(t.Context(), Ref{Name: name, Manifest: manifest}))
	}
	must(r.SetName(t.Context(), Ref{Name: "base:default", Manifest: manifest}))
	require.EqualValues(t, 2, must(r.Resolve(t.Context(), "base")).Generation)

	all := listNames(t, r, "", "")
	require.ElementsMatch(t, names, all)
	for i, name := range all {
		require.Equal(t, all[i+1:], append([]string{}, listNames(t, r, "", name)...), "after %s", name)
		for end := 1; end <= min(len(name), 24); end++ {
			want := slices.DeleteFunc(slices.Clone(all), func(other string) bool { return !strings.HasPrefix(other, name[:end]) })
			require.Equal(t, want, listNames(t, r, name[:end], ""), "prefix %s", name[:end])
		}
	}
	require.Empty(t, listNames(t, r, "../", ""))
}

func TestBadNames(t *testing.T) {
	r, s := newMemRepo(t)
	for _, name := range []string{
		"", ":default", "/a", "a/", "a//b", "..", "a/../b", "-a", "a b", "a\n", "größe", "a!", "a=b", "sha256:ab",
		strings.Repeat("n", maxName+1), strings.Repeat("N", maxName/2+1), strings.Repeat("a/", maxNameParts) + "a",
	} {
		_, err := r.SetName(t.Context(), Ref{Name: name})
		require.ErrorIs(t, err, ErrInvalid, "%q", name)
	}
	_, err := r.SetName(t.Context(), Ref{Name: "a", Manifest: Digest{1}})
	require.ErrorIs(t, err, ErrNotFound)
	require.ErrorIs(t, r.DeleteName(t.Context(), "a"), ErrNotFound)
	require.Equal(t, []string{markerKey}, s.keys(""))
}

func TestRacingWritersEachGetAGeneration(t *testing.T) {
	r := newDirRepo(t)
	manifest := mustPublish(t, r, "a", []byte("x")).Manifest
	refs := make([]Ref, 16)
	var writers sync.WaitGroup
	for i := range refs {
		writers.Go(func() {
			refs[i] = must(r.SetName(t.Context(), Ref{Name: "b", Manifest: manifest, Labels: map[string]string{"by": fmt.Sprint(i)}}))
		})
	}
	writers.Wait()
	slices.SortFunc(refs, func(a, b Ref) int { return int(a.Generation) - int(b.Generation) })
	for i, ref := range refs {
		require.EqualValues(t, i+1, ref.Generation)
	}
	require.Equal(t, refs[15], must(r.Resolve(t.Context(), "b")))
}

func TestALostAnswerDoesNotWriteANameTwice(t *testing.T) {
	_, s := newMemRepo(t)
	r := s.through(func(_ context.Context, op, _ string, do func() error) error {
		if err := do(); err != nil || op != "create" {
			return err
		}
		return store.ErrExists // as a retry would report
	})
	require.EqualValues(t, 1, mustPublish(t, r, "a", []byte("x")).Generation)
}

func TestInitAndOpen(t *testing.T) {
	s := newMemStore()
	_, err := Open(t.Context(), s)
	require.ErrorIs(t, err, ErrNotFound)
	require.NoError(t, s.Put(t.Context(), "thesis.txt", nil))
	_, err = Init(t.Context(), s)
	require.ErrorContains(t, err, "thesis.txt")

	r, s := newMemRepo(t)
	require.Equal(t, r.ID(), must(Open(t.Context(), s)).ID())
	_, err = Init(t.Context(), s)
	require.ErrorIs(t, err, ErrConflict)
	require.NoError(t, s.Put(t.Context(), markerKey, []byte(`{"format":2}`)))
	_, err = Open(t.Context(), s)
	require.ErrorIs(t, err, ErrVersion)
}

func TestExpireNeverUndoesAMove(t *testing.T) {
	r, s := newMemRepo(t)
	mustPublish(t, r, "a", []byte("old"))
	var moved Ref
	racing := s.through(func(_ context.Context, op, _ string, do func() error) error {
		if op == "create" && moved.Name == "" {
			moved = mustPublish(t, r, "a", []byte("new"))
		}
		return do()
	})
	when := time.Now().Add(time.Hour).UTC()
	must(racing.Expire(t.Context(), "a", when))
	ref := must(r.Resolve(t.Context(), "a"))
	require.Equal(t, moved.Manifest, ref.Manifest)
	require.Equal(t, when, ref.Expires)
}

func TestAnUnmountedShareIsNotAnEmptyOne(t *testing.T) {
	r := newDirRepo(t)
	mustPublish(t, r, "a", []byte("x"))
	dir, away := r.String(), filepath.Join(t.TempDir(), "away")
	require.NoError(t, errors.Join(os.Rename(dir, away), os.Mkdir(dir, 0o700)))

	_, resolveErr := r.Resolve(t.Context(), "a")
	_, publishErr := publish(t.Context(), r, "b", []byte("y"))
	_, gcErr := r.GC(t.Context(), GCOptions{DryRun: true})
	for _, err := range []error{resolveErr, publishErr, gcErr, r.DeleteName(t.Context(), "a")} {
		require.ErrorContains(t, err, "is it mounted?")
		require.False(t, unusable(err), "it may come back")
	}
	require.NoError(t, os.Remove(dir), "nothing may be written into the mount point")
	require.NoError(t, os.Rename(away, dir))
	requireContents(t, r, "a", []byte("x"))
}
