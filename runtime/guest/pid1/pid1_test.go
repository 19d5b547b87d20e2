package pid1_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime"
	"aenv/runtime/guest"
	"aenv/runtime/internal/testenv"
	"aenv/runtime/network"
)

// patience only ends a test that hangs.
const patience = 10 * time.Minute

func sparseFile(t *testing.T, size int64) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	require.NoError(t, os.Truncate(path, size))
	return path
}

func boot(t *testing.T, kernel runtime.Kernel, disk string) (runtime.VM, *guest.Client) {
	rt, err := testenv.NewRuntime(t.Context())
	require.NoError(t, err)
	ns, err := network.New()
	require.NoError(t, err)
	t.Cleanup(func() { ns.Close() })
	spec := runtime.Spec{Dir: t.TempDir(), CPUs: 1, MemoryMiB: 256, Memory: sparseFile(t, 256<<20), Disks: []string{disk}, Net: ns}
	vm, err := rt.Boot(t.Context(), spec, kernel)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, vm.Stop()) })
	return vm, guest.NewClient(ns.Dial)
}

func TestInit(t *testing.T) {
	_, client := boot(t, testenv.Kernel(t), testenv.RootDisk(t))
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, client.Init(ctx, guest.Init{User: "root"}))
	run := func(t *testing.T, script string) guest.Result {
		result, err := client.Run(ctx, guest.Command{Script: script})
		require.NoError(t, err)
		return result
	}

	t.Run("sets the system up", func(t *testing.T) {
		out := run(t, "cat /proc/mounts /proc/net/arp /proc/net/route <(echo $HOSTNAME) /etc/hosts").Stdout
		for _, want := range []string{
			"/dev/vda / ext4 rw,noatime", " /sys sysfs ", " /dev/pts devpts ", " /dev/shm tmpfs ", " /run tmpfs ", " /sys/fs/cgroup cgroup2 ",
			"0x6         06:00:a9:fe:00:16", "eth0\t00000000\t1600FEA9", "\nsandbox\n", "127.0.0.1\tlocalhost",
		} {
			require.Contains(t, out, want)
		}
		require.NotContains(t, run(t, "cat /proc/net/if_inet6").Stdout, "eth0")
		require.NoError(t, client.Flush(ctx))
	})
	t.Run("reaps orphans", func(t *testing.T) {
		require.Zero(t, run(t, `pid=$(sleep 0.1 >&- & echo $!); for ((i = 0; i < 600; i++)); do [ -e /proc/$pid ] || exit 0; sleep 0.1; done; exit 1`).ExitCode)
	})
	t.Run("keeps the control port from the guest", func(t *testing.T) {
		// A refusal of the unknown operation would be an answer.
		for _, ip := range []string{"127.0.0.1", "169.254.0.21"} {
			require.Empty(t, run(t, `exec 3<>/dev/tcp/`+ip+`/49982; printf '\0\0\0\1\77' >&3; dd bs=99 count=1 <&3`).Stdout)
		}
	})
	t.Run("survives signals and passes no immunity on", func(t *testing.T) {
		out := run(t, `for s in {1..64}; do kill -$s 1; done; cat /proc/self/oom_score_adj /proc/self/status`).Stdout
		require.Regexp(t, `(?s)^0\n.*SigBlk:\t0+\nSigIgn:\t0+\n`, out)
		require.NoError(t, client.Health(ctx))
	})
	t.Run("survives running out of memory", func(t *testing.T) {
		result := run(t, `dd if=/dev/zero bs=150M count=1 | dd of=/dev/null bs=150M iflag=fullblock; echo ${PIPESTATUS[*]}`)
		require.Contains(t, result.Stdout, "137", "killed")
		require.Equal(t, "alive\n", run(t, "echo alive").Stdout)
	})
}

func TestFatalErrorEndsTheVM(t *testing.T) {
	vm, _ := boot(t, testenv.Kernel(t), sparseFile(t, 1<<20))
	select {
	case <-vm.Done():
	case <-time.After(patience):
		t.Fatal("the guest still runs")
	}
	require.ErrorContains(t, vm.Err(), "aenv-guest: fatal: mount /dev/vda")
}
