package cache

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// TestFullDisk runs itself again in a namespace, where it can mount a small disk.
func TestFullDisk(t *testing.T) {
	if os.Getenv("AENV_TEST_NAMESPACE") == "" {
		inNamespace(t)
		return
	}
	const size = 48 << 20
	f, mount := newFixture(t), t.TempDir()
	if err := syscall.Mount("tmpfs", mount, "tmpfs", 0, "size=48m"); err != nil {
		t.Skipf("cannot mount a tmpfs: %v", err)
	}
	t.Cleanup(func() { require.NoError(t, syscall.Unmount(mount, syscall.MNT_DETACH)) })
	f.dir = filepath.Join(mount, "cache")
	chunks, hog := f.chunks(32), filepath.Join(mount, "hog")
	fillUp := func() { require.ErrorIs(t, os.WriteFile(hog, make([]byte, size+1), 0o600), syscall.ENOSPC) }

	// The disk is smaller than the limit: the cache works within what the reserve leaves.
	c := f.open(noMemory)
	reserve := newBudget(MinBytes, size).reserve
	f.churn(c, 48, func() {
		var fs syscall.Statfs_t
		require.NoError(t, syscall.Statfs(mount, &fs))
		require.GreaterOrEqual(t, int64(fs.Bavail)*fs.Bsize, reserve)
	})
	require.Zero(t, c.Stats().FailedFills)

	// Another program takes the rest: the cache gives way, and reads still work.
	fillUp()
	require.Equal(t, 32, f.read(c, chunks))
	s := c.Stats()
	require.ErrorIs(t, s.DiskError, syscall.ENOSPC)
	require.Equal(t, []int64{0, 32}, []int64{s.DiskBytes, s.FailedFills})

	// Without a byte left, it still closes and opens.
	fillUp()
	require.ErrorIs(t, c.Close(), syscall.ENOSPC)
	c = f.open(noMemory)
	require.ErrorIs(t, c.Stats().DiskError, syscall.ENOSPC)
	require.Equal(t, 32, f.read(c, chunks))

	require.NoError(t, os.Remove(hog))
	f.eventually(func() bool { return c.Stats().DiskError == nil })
	f.read(c, chunks)
	require.Zero(t, f.read(c, chunks))
}

func inNamespace(t *testing.T) {
	var out bytes.Buffer
	cmd := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "AENV_TEST_NAMESPACE=1")
	cmd.Stdout, cmd.Stderr = &out, &out
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	if err := cmd.Start(); err != nil {
		t.Skipf("needs a user and mount namespace: %v", err)
	}
	require.NoError(t, cmd.Wait(), "%s", &out)
	if bytes.Contains(out.Bytes(), []byte("--- SKIP")) {
		t.Skip(out.String())
	}
}
