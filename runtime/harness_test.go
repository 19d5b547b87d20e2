package runtime_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/runtime"
	"aenv/runtime/guest"
	"aenv/runtime/internal/testenv"
	"aenv/runtime/network"
)

const (
	page = 4 << 10
	mib  = 1 << 20
	// patience only ends a test that hangs.
	patience = 10 * time.Minute
)

// host is the plug-in under test, with what it boots.
type host struct {
	runtime.Runtime
	kernel runtime.Kernel
	disk   string
}

func newHost(t testing.TB) *host {
	kernel := testenv.Kernel(t)
	rt, err := testenv.NewRuntime(t.Context())
	require.NoError(t, err)
	t.Logf("%+v", rt.Identity())
	return &host{rt, kernel, testenv.RootDisk(t)}
}

// image is a captured VM as flat files. A first boot has no state.
type image struct {
	cpus, memoryMiB int
	memory, state   string
	disks           []string
}

// machine is a VM under test.
type machine struct {
	runtime.VM
	t      testing.TB
	ctx    context.Context
	spec   runtime.Spec
	client *guest.Client
}

func (h *host) blank(t testing.TB, cpus, memoryMiB int) image {
	return image{cpus: cpus, memoryMiB: memoryMiB, memory: sparseFile(t, int64(memoryMiB)*mib), disks: []string{h.disk}}
}

// newMachine makes all but the VM: a namespace, copies of the disks, and a
// directory whose path is too long for a socket and awkward in an option.
func newMachine(t testing.TB, from image) *machine {
	dir := filepath.Join(t.TempDir(), strings.Repeat("a long, odd=name ", 8))
	require.NoError(t, os.Mkdir(dir, 0o700))
	ns, err := network.New()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	m := &machine{t: t, ctx: ctx, client: guest.NewClient(ns.Dial)}
	m.spec = runtime.Spec{Dir: dir, CPUs: from.cpus, MemoryMiB: from.memoryMiB, Memory: from.memory, Disks: copyFiles(t, from.disks), Net: ns}
	t.Cleanup(func() {
		cancel()
		m.client.Close()
		ns.Close()
		if m.VM != nil {
			require.NoError(t, m.Stop())
		}
		if log, err := os.ReadFile(filepath.Join(dir, "console.log")); err == nil && t.Failed() {
			t.Logf("console:\n%s", log)
		}
		require.NoError(t, runtime.Reap(dir))
	})
	return m
}

// start boots or restores an image and waits for the guest. As a node does, it boots
// again if the kernel panics at once, which an emulator's with several CPUs rarely does.
func (h *host) start(t testing.TB, from image) *machine {
	for tries := 1; ; tries++ {
		m := newMachine(t, from)
		m.launch(h, from)
		err := m.tryInit()
		if err == nil || from.state != "" || from.cpus == 1 || tries == 3 || !errors.Is(m.Err(), runtime.ErrGuestExit) {
			require.NoError(t, err)
			return m
		}
		t.Log("booting again:", m.Err())
	}
}

func (m *machine) launch(h *host, from image) {
	// The VM has to outlive this context.
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	var err error
	if from.state == "" {
		m.VM, err = h.Boot(ctx, m.spec, h.kernel)
	} else {
		m.VM, err = h.Restore(ctx, m.spec, from.state)
	}
	require.NoError(m.t, err)
}

// alive returns a context that also ends with the VMM.
func (m *machine) alive() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(m.ctx)
	go func() {
		select {
		case <-m.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

func (m *machine) init() { require.NoError(m.t, m.tryInit()) }

func (m *machine) tryInit() error {
	ctx, cancel := m.alive()
	defer cancel()
	return m.client.Init(ctx, guest.Init{User: "root"})
}

func (m *machine) run(format string, args ...any) string {
	m.t.Helper()
	ctx, cancel := m.alive()
	defer cancel()
	result, err := m.client.Run(ctx, guest.Command{Script: "set -e; " + fmt.Sprintf(format, args...)})
	require.NoError(m.t, err)
	require.Zero(m.t, result.ExitCode, result.Stderr)
	return result.Stdout
}

// layer is one capture.
type layer struct {
	runtime.Capture
	extents []runtime.Extent
	bytes   int64
}

func newCapture(t testing.TB, how runtime.Capture) runtime.Capture {
	dir := t.TempDir()
	how.State, how.Memory = filepath.Join(dir, "state"), filepath.Join(dir, "memory")
	return how
}

// capture leaves the VM frozen.
func (m *machine) capture(how runtime.Capture) layer {
	m.t.Helper()
	l := layer{Capture: newCapture(m.t, how)}
	require.NoError(m.t, m.Freeze(m.ctx))
	var err error
	l.extents, err = m.Capture(m.ctx, l.Capture)
	require.NoError(m.t, err)
	require.NoError(m.t, os.Chmod(l.State, 0o644))
	var end int64
	for _, e := range l.extents {
		if e.Offset < end || e.Length <= 0 || e.Offset%page != 0 || e.Length%page != 0 {
			require.Failf(m.t, "bad extent", "%+v after %d", e, end)
		}
		end = e.Offset + e.Length
		l.bytes += e.Length
	}
	require.LessOrEqual(m.t, end, int64(m.spec.MemoryMiB)*mib)
	return l
}

// merge lays captures, oldest first, over the frozen VM's memory file.
func (m *machine) merge(layers ...layer) image {
	merged := image{
		cpus: m.spec.CPUs, memoryMiB: m.spec.MemoryMiB,
		memory: copyFiles(m.t, []string{m.spec.Memory})[0],
		state:  layers[len(layers)-1].State,
		disks:  copyFiles(m.t, m.spec.Disks),
	}
	for _, l := range layers {
		copyExtents(m.t, merged.memory, l.Memory, l.extents)
	}
	return merged
}

// pause captures and stops the VM.
func (m *machine) pause() image {
	merged := m.merge(m.capture(runtime.Capture{Last: true}))
	require.NoError(m.t, m.Stop())
	return merged
}

func sparseFile(t testing.TB, size int64) string {
	path := filepath.Join(t.TempDir(), "file, sparse")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	require.NoError(t, errors.Join(os.Truncate(path, size), os.Chmod(path, 0o666)))
	return path
}

// copyFiles keeps holes.
func copyFiles(t testing.TB, paths []string) (copies []string) {
	for _, path := range paths {
		f, err := os.Open(path)
		require.NoError(t, err)
		var data []runtime.Extent
		for end := int64(0); ; {
			start, err := f.Seek(end, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				break
			}
			require.NoError(t, err)
			end, err = f.Seek(start, unix.SEEK_HOLE)
			require.NoError(t, err)
			data = append(data, runtime.Extent{Offset: start, Length: end - start, FileOffset: start})
		}
		size, err := f.Seek(0, io.SeekEnd)
		require.NoError(t, errors.Join(err, f.Close()))
		copies = append(copies, sparseFile(t, size))
		copyExtents(t, copies[len(copies)-1], path, data)
	}
	return copies
}

func copyExtents(t testing.TB, to, from string, extents []runtime.Extent) {
	src, err := os.Open(from)
	require.NoError(t, err)
	defer src.Close()
	dst, err := os.OpenFile(to, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer dst.Close()
	buf := make([]byte, mib)
	for _, e := range extents {
		n, err := io.CopyBuffer(io.NewOffsetWriter(dst, e.Offset), io.NewSectionReader(src, e.FileOffset, e.Length), buf)
		require.NoError(t, err)
		require.Equal(t, e.Length, n)
	}
}
