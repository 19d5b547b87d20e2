package e2e

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGuestsUseUblkWhereTheKernelHasIt(t *testing.T) {
	n := sharedNode(t)
	if _, err := os.Stat("/dev/ublk-control"); err != nil {
		t.Skip("SKIPPED: this kernel has no ublk; `make test-kvm LAB=1` runs it")
	}
	b := n.create(t, "base")
	links, _ := filepath.Glob(n.path("run", "blocks", "disks", "*"+b.SandboxID+"*"))
	require.Len(t, links, 1)
	info, err := os.Stat(links[0])
	require.NoError(t, err)
	require.Equal(t, os.ModeDevice, info.Mode().Type())

	// The data passes the guest's cache and is not flushed, so it stays in the host's.
	const read = "dd if=data iflag=direct bs=1M status=none | sha256sum"
	sum := b.run("head -c 1M /dev/urandom | dd of=data bs=1M iflag=fullblock oflag=direct status=none; " + read)
	b.pause()
	b.resume()
	require.Equal(t, sum, b.run(read))
}

func TestDiskQuota(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[storage]\ndisk_quota = \"8MiB\"\n")
	greedy, neighbour := n.create(t, "base"), n.create(t, "base")
	result, err := n.Run(t.Context(), greedy.Sandbox, "dd if=/dev/zero of=data bs=1M count=64 oflag=direct")
	require.NoError(t, err)
	require.Contains(t, result.Stderr, "Input/output error")
	uppers, _ := filepath.Glob(n.path("staging", "uppers", "*"))
	require.NotEmpty(t, uppers)
	for _, upper := range uppers {
		var stat syscall.Stat_t
		require.NoError(t, syscall.Stat(upper, &stat))
		require.Less(t, stat.Blocks*512, int64(24<<20))
	}
	require.Equal(t, "fine", neighbour.run("echo fine >file && sync file && cat file"))
	weighed, err := n.Weigh(t.Context(), greedy.SandboxID)
	require.NoError(t, err)
	require.Greater(t, weighed.Host.DiskBytes, int64(6<<20))
	greedy.pause()
	require.Contains(t, greedy.warnings(), "it exceeded its disk quota")
	require.Empty(t, neighbour.warnings())
	greedy.awaitDurable()
	require.NoError(t, n.Delete(t.Context(), greedy.SandboxID))
}
