package runtime_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	goruntime "runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/runtime"
)

// smallFaults fails on advice that makes the kernel read megabytes for each page that a guest touches.
func (s *suite) smallFaults(t *testing.T) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", s.start(t, s.template).PID()))
	require.NoError(t, err)
	require.Contains(t, string(maps), "VmFlags:")
	require.False(t, strings.Contains(string(maps), " hg "), "a mapping asks for huge pages")
}

// patched restores a capture as its pages over the template's own memory file.
func (s *suite) patched(t *testing.T) {
	m := s.start(t, s.template)
	require.Equal(t, "2", m.count())
	own := m.writeRandom("own", 8)
	captured := m.capture(runtime.Capture{Last: true})
	from := m.merge(captured)
	require.NoError(t, m.Stop())

	patch, packed := runtime.Patch{File: filepath.Join(t.TempDir(), "patch")}, []byte(nil)
	memory, err := os.ReadFile(from.memory)
	require.NoError(t, err)
	for _, e := range captured.extents {
		patch.Extents = append(patch.Extents, runtime.Extent{Offset: e.Offset, Length: e.Length, FileOffset: int64(len(packed))})
		packed = append(packed, memory[e.Offset:][:e.Length]...)
	}
	require.NoError(t, os.WriteFile(patch.File, packed, 0o600))
	start := func() *machine {
		shared := from
		shared.memory = s.template.memory
		m := newMachine(t, shared)
		m.spec.Patch = patch
		m.launch(s.host, shared)
		m.init()
		m.requireFile("own", own)
		require.Equal(t, "3", m.count())
		return m
	}

	m = start()
	next := m.capture(runtime.Capture{})
	require.Less(t, next.bytes, int64(6*mib), "the patch was captured again")
	m.spec.Memory = from.memory
	merged := m.merge(next)
	require.NoError(t, m.Stop())
	m = s.start(t, merged)
	m.requireFile("own", own)
	require.Equal(t, "4", m.count())

	if m = start(); s.Identity().Runtime == "qemu" { // which alone goes by content
		require.Greater(t, m.capture(runtime.Capture{Stale: &patch.Extents}).bytes, int64(8*mib))
	}

	broken := newMachine(t, from)
	broken.spec.Patch = runtime.Patch{File: os.DevNull, Extents: patch.Extents}
	_, err = s.Restore(broken.ctx, broken.spec, from.state)
	require.ErrorContains(t, err, "read a patch")
}

// stuckVCPU holds a vCPU for longer than Firecracker waits for one, as a store that is down does.
func (s *suite) stuckVCPU(t *testing.T) {
	if s.Identity().Runtime != "firecracker" {
		t.Skip("SKIPPED: only Firecracker gives up on a vCPU")
	}
	m := s.start(t, s.template)
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", m.PID()))
	var vcpu int
	for _, thread := range threads {
		if strings.HasPrefix(read(t, thread, "comm"), "fc_vcpu") {
			_, _ = fmt.Sscan(filepath.Base(thread), &vcpu)
		}
	}
	held, released := make(chan error), make(chan error, 1)
	go func() {
		goruntime.LockOSThread()
		err := unix.PtraceSeize(vcpu)
		if err == nil {
			err = unix.PtraceInterrupt(vcpu)
		}
		held <- err
		time.Sleep(35 * time.Second)
		released <- unix.PtraceDetach(vcpu)
	}()
	require.NoError(t, <-held)
	brief, cancel := context.WithTimeout(m.ctx, 5*time.Second)
	defer cancel()
	require.Error(t, m.Freeze(brief))
	require.NoError(t, m.Thaw(m.ctx))
	require.NoError(t, <-released)
	require.Equal(t, "2", m.count())

	m = s.start(t, m.pause())
	require.Equal(t, "3", m.count())
}
