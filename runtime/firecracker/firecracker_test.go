package firecracker

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOldReleaseIsRefused(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "firecracker")
	require.NoError(t, os.WriteFile(binary, []byte("#!/bin/sh\necho Firecracker v1.14.1\n"), 0o700))
	_, err := New(t.Context(), Config{Binary: binary})
	require.ErrorContains(t, err, "is Firecracker 1.14.1, and 1.15.0 or later is needed")
}

func TestHoleProbe(t *testing.T) {
	// The thread keeps the mounts to itself, and ends with the test.
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Skip("SKIPPED: mounting needs root: ", err)
	}
	require.NoError(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	var probe holeProbe
	for fs, want := range map[string]bool{"tmpfs": true, "ramfs": false} {
		dir := t.TempDir()
		require.NoError(t, unix.Mount(fs, dir, fs, 0, ""))
		t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, 0)) })
		exact, err := probe.exact(dir)
		require.NoError(t, err)
		require.Equal(t, want, exact, fs)
		left, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Empty(t, left)
	}
}
