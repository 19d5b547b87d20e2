package runtime_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"aenv/runtime"
	"aenv/runtime/internal/cgroup"
	"aenv/runtime/internal/testenv"
)

func (s *suite) spare(t *testing.T) {
	m := newMachine(t, s.template)
	early := filepath.Join(t.TempDir(), "early")
	require.NoError(t, os.Mkdir(early, 0o700))
	spare, err := s.Prepare(m.ctx, early, m.spec.Net)
	require.NoError(t, err)
	require.NoError(t, os.Remove(m.spec.Dir))
	require.NoError(t, os.Rename(early, m.spec.Dir))
	m.VM, err = spare.Restore(m.ctx, m.spec, s.template.state)
	require.NoError(t, err)
	m.init()
	require.Equal(t, "2", m.count())
	require.Equal(t, "3", s.start(t, m.pause()).count())

	m = newMachine(t, s.template)
	spare, err = s.Prepare(m.ctx, m.spec.Dir, m.spec.Net)
	require.NoError(t, err)
	require.NoError(t, runtime.Reap(m.spec.Dir))
	<-spare.Done()
	_, err = spare.Restore(m.ctx, m.spec, s.template.state)
	require.ErrorContains(t, err, "signal: killed")
}

func (m *machine) status() procfs.ProcStatus {
	process, err := procfs.NewProc(m.PID())
	require.NoError(m.t, err)
	status, err := process.NewStatus()
	require.NoError(m.t, err)
	return status
}

func (m *machine) group() (group cgroup.Group) {
	if _, err := runtime.CheckLimits(); err != nil {
		m.t.Skip("SKIPPED: this host has no cgroups for VMMs: ", err)
	}
	require.NoError(m.t, json.Unmarshal([]byte(read(m.t, m.spec.Dir, "cgroup.json")), &group))
	return group
}

func read(t testing.TB, path ...string) string {
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return strings.TrimSpace(string(data))
}

func (s *suite) confinement(t *testing.T) {
	m, other := s.start(t, s.template), s.start(t, s.template)
	process := fmt.Sprint("/proc/", m.PID())
	require.NotContains(t, m.status().UIDs, uint64(0))
	require.NotContains(t, m.status().GIDs, uint64(0))
	require.NotEqual(t, m.status().UIDs, other.status().UIDs)
	require.Regexp(t, `(?s)Groups:\s*\n.*CapEff:\t0+\n.*NoNewPrivs:\t1`, read(t, process, "status"))
	require.FileExists(t, process+"/root/disk0")
	for _, hidden := range []string{"/etc/passwd", "/proc", "/var", m.spec.Disks[0], other.spec.Disks[0]} {
		_, err := os.Lstat(process + "/root" + hidden)
		require.ErrorIs(t, err, os.ErrNotExist, hidden)
	}
	require.NotContains(t, read(t, "/proc/self/mountinfo"), "/disk0", "a mount of the jail reached the host")
	require.Regexp(t, ` /state ro,`, read(t, process, "mountinfo"))
	if testenv.RuntimeName() == "firecracker" {
		require.Regexp(t, ` /memory ro,`, read(t, process, "mountinfo"))
		if _, err := os.Stat(process + "/root/firecracker.pid"); err != nil {
			t.Log("NOT TESTED: the jailer, which lies neither beside Firecracker nor on PATH")
		}
	} else {
		require.Contains(t, read(t, process, "status"), "Seccomp_filters:\t3", "our two and QEMU's own")
	}

	group := m.group()
	cpu, memory := "cpu.cfs_quota_us", "memory.limit_in_bytes"
	if group.Unified {
		cpu, memory = "cpu.max", "memory.max"
	}
	require.Regexp(t, `^150000\b`, read(t, group.CPU, cpu))
	require.Regexp(t, `^[3-9]\d{8}$`, read(t, group.Memory, memory))
	require.Equal(t, "256", read(t, group.PIDs, "pids.max"))
	for _, dir := range []string{group.CPU, group.Memory, group.PIDs} {
		require.Equal(t, fmt.Sprint(m.PID()), read(t, dir, "cgroup.procs"))
	}
	require.NoError(t, runtime.Reap(m.spec.Dir))
	for _, dir := range []string{group.CPU, group.Memory, group.PIDs} {
		require.NoDirExists(t, dir)
	}
}

// outOfMemory lowers the limit, which is too high for a guest to reach.
func (s *suite) outOfMemory(t *testing.T) {
	m := s.start(t, s.template)
	if swaps := read(t, "/proc/swaps"); strings.Contains(swaps, "\n") {
		t.Skip("SKIPPED: this host would swap instead")
	}
	require.NoError(t, m.group().LimitMemory(int64(m.status().RssAnon)+24*mib))
	m.dieOf(`dd if=/dev/zero of=/dev/shm/big bs=1M count=50`)
	require.ErrorIs(t, m.Err(), runtime.ErrOutOfMemory)
}

func (s *suite) freedMemory(t *testing.T) {
	const freed = 48 * mib
	m := s.start(t, s.template)
	m.run(`dd if=/dev/zero of=/dev/shm/big bs=1M count=%d`, freed/mib)
	full := m.status().RssAnon
	m.run(`: >/dev/shm/big`)
	for m.status().RssAnon > full-freed/2 {
		require.NoError(t, m.ctx.Err(), "the VMM kept the freed memory")
		time.Sleep(100 * time.Millisecond)
	}
	// What is written over freed pages is captured, by either method.
	again := m.writeRandom("again", 24)
	diff := m.capture(runtime.Capture{})
	m.requireMemory(m.merge(diff))
	require.NoError(t, m.Thaw(m.ctx))
	merged := m.merge(m.capture(runtime.Capture{Cumulative: true}))
	m.requireMemory(merged)
	require.NoError(t, m.Stop())

	m = s.start(t, merged)
	m.requireFile("again", again)
	m.requireFile("random", s.random)
}

// dropped reports whether a page of RAM is one that the balloon has given back. It
// then reads as zeros, or again as the memory file, and the VMM has no copy of its own.
func (m *machine) dropped(address int64, content []byte, offset int64) bool {
	const exclusive, file = 1 << 56, 1 << 61
	at := func(path string, offset int64, size int) []byte {
		f, err := os.Open(path)
		require.NoError(m.t, err)
		defer f.Close()
		data := make([]byte, size)
		_, err = f.ReadAt(data, offset)
		require.NoError(m.t, err)
		return data
	}
	entry := binary.NativeEndian.Uint64(at(fmt.Sprintf("/proc/%d/pagemap", m.PID()), address/page*8, 8))
	if entry&file != 0 {
		return bytes.Equal(content, at(m.spec.Memory, offset, page))
	}
	return entry&exclusive == 0 && bytes.Equal(content, make([]byte, page))
}
