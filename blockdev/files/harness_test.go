package files_test

import (
	"bytes"
	"io"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/files"
	"aenv/blockdev/image"
	"aenv/repo"
	"aenv/repo/repotest"
)

// The file systems here are made and changed by e2fsprogs, and git judges the patches.
func run(t testing.TB, dir, stdin string, argv ...string) string {
	t.Helper()
	path, err := exec.LookPath(argv[0])
	if err != nil {
		if path, err = exec.LookPath("/sbin/" + argv[0]); err != nil {
			t.Skipf("SKIPPED: %s is not installed", argv[0])
		}
	}
	cmd := exec.Command(path, argv[1:]...)
	cmd.Dir, cmd.Stdin = dir, strings.NewReader(stdin)
	cmd.Env = append(os.Environ(), "E2FSPROGS_FAKE_TIME=1700000000", "GIT_CEILING_DIRECTORIES="+filepath.Dir(dir))
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%q: %s", argv, out)
	return string(out)
}

// directory returns a new one, in which a shell script has run.
func directory(t testing.TB, script string) string {
	dir := t.TempDir()
	run(t, dir, "", "bash", "-ec", script)
	return dir
}

func makeDisk(t testing.TB, dir, size string, options ...string) string {
	disk := filepath.Join(t.TempDir(), "disk")
	run(t, dir, "", append(append([]string{"mke2fs", "-q", "-t", "ext4", "-d", "."}, options...), disk, size)...)
	return disk
}

// change returns a copy of a disk, in which debugfs has run some commands.
func change(t testing.TB, disk, commands string) string {
	changed := filepath.Join(t.TempDir(), "disk")
	run(t, "/", "", "cp", disk, changed)
	run(t, filepath.Dir(changed), commands+"\n", "debugfs", "-w", "-f", "-", changed)
	return changed
}

type store struct {
	testing.TB
	repo *repo.Repo
}

func newStore(t testing.TB) store { return store{t, repotest.New(t)} }

func (s store) manifest(source string) *repo.Manifest {
	result, err := image.Import(s.Context(), s.repo, source, "disk", image.Options{})
	require.NoError(s, err)
	m, err := s.repo.Manifest(s.Context(), result.Ref.Manifest)
	require.NoError(s, err)
	return m
}

func (s store) try(source string) (*files.Tree, error) {
	return files.Open(s.Context(), files.NewReader(s.repo), s.manifest(source), "")
}

func (s store) open(source string) *files.Tree {
	tree, err := s.try(source)
	require.NoError(s, err)
	return tree
}

func (s store) read(tree *files.Tree, path string) string {
	r, err := tree.Read(s.Context(), path)
	require.NoError(s, err)
	var data bytes.Buffer
	_, err = io.Copy(&data, r)
	require.NoError(s, err)
	return data.String()
}

func gather[T any](items iter.Seq2[T, error]) (all []T, err error) {
	for item, err := range items {
		if err != nil {
			return all, err
		}
		all = append(all, item)
	}
	return all, nil
}

func (s store) paths(tree *files.Tree, scope files.Scope) (paths []string) {
	all, err := gather(tree.List(s.Context(), scope))
	require.NoError(s, err)
	for _, f := range all {
		paths = append(paths, f.Path)
	}
	return paths
}

func (s store) changes(a, b *files.Tree, scope files.Scope) (lines []string) {
	all, err := gather(files.Diff(s.Context(), a, b, scope))
	require.NoError(s, err)
	for _, c := range all {
		lines = append(lines, c.Kind+" "+c.Path)
	}
	return lines
}
