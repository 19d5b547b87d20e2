package pid1_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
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

// dataDisk holds its name in sub/name.
func dataDisk(t *testing.T, name string) string {
	dir, disk := t.TempDir(), sparseFile(t, 8<<20)
	require.NoError(t, os.Mkdir(dir+"/sub", 0o755))
	require.NoError(t, os.WriteFile(dir+"/sub/name", []byte(name+"\n"), 0o644))
	out, err := exec.Command("mke2fs", "-q", "-t", "ext4", "-d", dir, disk).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return disk
}

func boot(t *testing.T, kernel runtime.Kernel, disks ...string) (runtime.VM, *guest.Client) {
	rt, err := testenv.NewRuntime(t.Context())
	require.NoError(t, err)
	ns, err := network.New()
	require.NoError(t, err)
	t.Cleanup(func() { ns.Close() })
	spec := runtime.Spec{Dir: t.TempDir(), CPUs: 1, MemoryMiB: 256, Memory: sparseFile(t, 256<<20), Disks: disks, Net: ns}
	for _, path := range append([]string{spec.Memory}, disks...) {
		require.NoError(t, os.Chmod(path, 0o666))
	}
	vm, err := rt.Boot(t.Context(), spec, kernel)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(vm.Stop(), runtime.Reap(spec.Dir))) })
	return vm, guest.NewClient(ns.Dial)
}

func TestInit(t *testing.T) {
	kernel := testenv.Kernel(t)
	disks := []string{testenv.RootDisk(t), dataDisk(t, "one"), dataDisk(t, "two"), sparseFile(t, 1<<20)}
	vm, client := boot(t, kernel, disks...)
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
	drives := []guest.Drive{{Disk: 2, Path: "/mnt/two", SubPath: "sub", ReadOnly: true}, {Disk: 1, Path: "/one"}, {Disk: 1, Path: "/view", SubPath: "/sub/", ReadOnly: true}}
	t.Run("mounts drives once", func(t *testing.T) {
		for range 2 {
			require.NoError(t, client.Init(ctx, guest.Init{Drives: drives}))
		}
		result := run(t, "cat /one/sub/name /mnt/two/name /view/name; : >/mnt/two/new; : >/view/new; : >/one/new")
		require.Equal(t, "one\ntwo\none\n", result.Stdout)
		require.Zero(t, result.ExitCode)
		require.Equal(t, 2, strings.Count(result.Stderr, "Read-only file system"), result.Stderr)
		require.Equal(t, 4, strings.Count(run(t, "cat /proc/mounts").Stdout, " ext4 "))
		for want, drive := range map[string]guest.Drive{
			"mount disk 3 on /x: it holds no ext4": {Disk: 3, Path: "/x"},
			"no such disk":                         {Disk: 4, Path: "/x"},
			"no directory none":                    {Disk: 1, Path: "/x", SubPath: "none"},
			"no directory sub/name":                {Disk: 1, Path: "/x", SubPath: "sub/name"},
			"not a directory":                      {Disk: 1, Path: "/etc/passwd"},
		} {
			require.ErrorContains(t, client.Init(ctx, guest.Init{Drives: []guest.Drive{drive}}), want)
		}
	})
	t.Run("measures itself", func(t *testing.T) {
		// Free pages count as used for the moment in which the balloon reports them.
		measure := func() (least guest.Metrics) {
			for i := range 5 {
				m, err := client.Metrics(ctx)
				require.NoError(t, err)
				if i == 0 || m.MemUsed < least.MemUsed {
					least = m
				}
				time.Sleep(100 * time.Millisecond)
			}
			return least
		}
		before := measure()
		require.Zero(t, run(t, "dd if=/dev/zero of=/dev/shm/big bs=1M count=96 && dd if=/dev/zero of=/big bs=1M count=2 conv=fsync").ExitCode)
		after := measure()
		require.EqualValues(t, 1, after.CPUs)
		require.Greater(t, after.CPUBusy, before.CPUBusy)
		require.GreaterOrEqual(t, after.CPUTotal, after.CPUBusy)
		// So do those on the kernel's per-CPU lists, which hold up to an eighth of all.
		require.InDelta(t, 96<<20, after.MemUsed-before.MemUsed, 32<<20)
		require.InDelta(t, 2<<20, after.DiskUsed-before.DiskUsed, 1<<18)
		require.InDelta(t, 220<<20, after.MemTotal, 36<<20)
		require.InDelta(t, 12<<20, after.DiskTotal, 4<<20)
		run(t, ": >/dev/shm/big")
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
		out := run(t, `for i in {1..50}; do for s in {1..64}; do kill -$s 1; done; done; cat /proc/self/oom_score_adj /proc/self/status`).Stdout
		require.Regexp(t, `(?s)^0\n.*SigBlk:\t0+\nSigIgn:\t0+\n`, out)
		require.NoError(t, client.Health(ctx))
	})
	t.Run("survives running out of memory", func(t *testing.T) {
		result := run(t, `dd if=/dev/zero bs=150M count=1 | dd of=/dev/null bs=150M iflag=fullblock; echo ${PIPESTATUS[*]}`)
		require.Contains(t, result.Stdout, "137", "killed")
		require.Equal(t, "alive\n", run(t, "echo alive").Stdout)
	})
	t.Run("flushes enough for a boot from the disks alone", func(t *testing.T) {
		require.Zero(t, run(t, "for i in {1..200}; do echo $i >/f$i; done; echo drive >/one/new").ExitCode)
		require.NoError(t, client.Flush(ctx))
		require.NoError(t, vm.Stop())
		_, client = boot(t, kernel, disks...)
		require.NoError(t, client.Init(ctx, guest.Init{Drives: drives}))
		require.Equal(t, "drive\n", run(t, `for i in {1..200}; do read -r n </f$i; [ $n = $i ] || echo lost $i; done; cat /one/new`).Stdout)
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
