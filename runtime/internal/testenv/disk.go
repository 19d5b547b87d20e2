package testenv

import (
	"archive/tar"
	"errors"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// essential matches the few files of the root file system that the tests use.
var essential = regexp.MustCompile(`^(bin|lib|lib64|etc/(passwd|group)|usr/bin/(bash|cat|dd|sleep|sync)|` +
	`usr/(lib64|lib/x86_64-linux-gnu)/(ld-linux|libc\.so|libtinfo\.so)[^/]*)$`)

// RootDisk builds a 16 MiB root disk, small enough to copy for every guest.
func RootDisk(t testing.TB) string {
	t.Helper()
	archive, err := os.Open(filepath.Join(os.Getenv("AENV_TEST_ASSETS"), "rootfs.tar"))
	require.NoError(t, err)
	defer archive.Close()
	root := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(root, "root"), 0o700))
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		if name := path.Clean(header.Name); essential.MatchString(name) {
			require.NoError(t, extract(filepath.Join(root, name), header, entries))
		}
	}
	disk := filepath.Join(t.TempDir(), "root.ext4")
	out, err := exec.Command("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", root, disk, "16M").CombinedOutput()
	require.NoError(t, err, "%s", out)
	return disk
}

func extract(target string, header *tar.Header, content io.Reader) error {
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	if header.Typeflag == tar.TypeSymlink {
		return os.Symlink(header.Linkname, target)
	}
	data, err := io.ReadAll(content)
	if err != nil {
		return err
	}
	return os.WriteFile(target, data, header.FileInfo().Mode().Perm())
}
