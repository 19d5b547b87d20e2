package buildcontext

import (
	"archive/tar"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func pack(t *testing.T, dir, pattern string) (names []string, hash string) {
	t.Helper()
	c, err := Open(dir, dir+"/Dockerfile")
	require.NoError(t, err)
	part, err := c.Pack(t.Context(), pattern)
	require.NoError(t, err)
	defer part.Close()
	for archive := tar.NewReader(part.Reader()); ; {
		h, err := archive.Next()
		if err != nil {
			return names, part.Hash
		}
		names = append(names, h.Name)
	}
}

func write(t *testing.T, dir string, files map[string]string) {
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(dir+"/"+name), 0o755))
		require.NoError(t, os.WriteFile(dir+"/"+name, []byte(text), 0o644))
	}
}

func TestAPartHoldsWhatItSelects(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	write(t, dir, map[string]string{".dockerignore": "\ufeff.*\r\nout/*\r\n*.log\r\n!keep.log\r\n", "a/x.go": "", "out/o": "", "keep.log": "", "skip.log": ""})
	write(t, outside, map[string]string{"secret": ""})
	require.NoError(t, os.Symlink("a/x.go", dir+"/link"))
	require.NoError(t, os.Symlink(outside, dir+"/away"))
	for pattern, want := range map[string][]string{
		"/": {"a/", "a/x.go", "away", "keep.log", "link", "out/"}, "/*.log": {"keep.log"}, "/out": {"out/"}, "/link": {"a/", "a/x.go", "link"},
		"/away/secret": {"away"}, "/none": nil,
	} {
		names, _ := pack(t, dir, pattern)
		require.Equal(t, want, names, pattern)
	}
	write(t, dir, map[string]string{"Dockerfile.dockerignore": "keep.log"})
	names, _ := pack(t, dir, "/*.log")
	require.Equal(t, []string{"skip.log"}, names)
}

func TestTheHashFollowsAllButTimes(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, map[string]string{"f": "one"})
	_, first := pack(t, dir, "/f")
	require.NoError(t, os.Chtimes(dir+"/f", time.Time{}, time.Unix(5, 5)))
	write(t, dir, map[string]string{"other": ""})
	_, same := pack(t, dir, "/f")
	write(t, dir, map[string]string{"f": "two"})
	_, written := pack(t, dir, "/f")
	require.NoError(t, os.Chmod(dir+"/f", 0o755))
	_, changed := pack(t, dir, "/f")
	require.Equal(t, first, same)
	require.Len(t, map[string]bool{first: true, written: true, changed: true}, 3)
}
