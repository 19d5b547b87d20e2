// Package qemu runs VMs on QEMU's microvm machine, with KVM or in software
// emulation.
package qemu

import (
	"context"
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"aenv/runtime"
	"aenv/runtime/internal/plugin"
	"aenv/runtime/internal/vmm"
)

const (
	name       = "qemu"
	socketName = "qmp.sock"
)

var (
	minVersion = plugin.Version{6, 2, 0}
	// fileVersion is the first that migrates to and from a path. Later ones
	// deprecate doing so through a descriptor.
	fileVersion = plugin.Version{8, 2, 0}
)

// Config selects a QEMU.
type Config struct {
	// Binary defaults to qemu-system-x86_64 on PATH.
	Binary string
	// KVM selects hardware virtualization instead of software emulation.
	KVM bool
}

type qemu struct {
	binary   string
	version  plugin.Version
	kvm      bool
	tscKHz   int // of the host, in emulation
	identity runtime.Identity
}

// New checks the binary and returns the plug-in. It does not check that KVM works.
func New(ctx context.Context, config Config) (runtime.Runtime, error) {
	q := &qemu{kvm: config.KVM}
	var err error
	if q.binary, err = plugin.FindBinary(config.Binary, "qemu-system-x86_64"); err != nil {
		return nil, fmt.Errorf("find QEMU: %w", err)
	}
	if q.version, err = plugin.AskVersion(ctx, q.binary, "--version"); err != nil {
		return nil, err
	}
	if q.version.Before(minVersion) {
		return nil, fmt.Errorf("%s is QEMU %s, and %s or later is needed", q.binary, q.version, minVersion)
	}
	q.identity = runtime.Identity{Runtime: name, Version: q.version.String(), Model: q.model()}
	if q.kvm {
		q.identity.CPU, err = plugin.HostCPU()
	} else {
		q.tscKHz, err = hostTSCKHz()
		q.identity.CPU = fmt.Sprintf("%s at %d MHz", emulatedCPU, (q.tscKHz+500)/1000)
	}
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (q *qemu) Identity() runtime.Identity { return q.identity }

func (q *qemu) CanRestore(captured runtime.Identity) error {
	version, _ := plugin.ParseVersion(captured.Version)
	switch here := q.identity; {
	case captured.Runtime != here.Runtime:
		return plugin.Mismatch("the runtime", captured.Runtime, here.Runtime)
	// The microvm machine has no versions, so it is stable only within a release.
	case version[0] != q.version[0] || version[1] != q.version[1]:
		return plugin.Mismatch("QEMU", captured.Version, here.Version)
	case captured.Model != here.Model:
		return plugin.Mismatch("the machine", captured.Model, here.Model)
	case !q.fitsCPU(captured.CPU):
		return plugin.Mismatch("the CPU", captured.CPU, here.CPU)
	}
	return nil
}

// fitsCPU allows an emulated guest's clock, which counts the host's cycles, to
// run 1% off.
func (q *qemu) fitsCPU(captured string) bool {
	if q.kvm {
		return captured == q.identity.CPU
	}
	rate, sameModel := strings.CutPrefix(captured, emulatedCPU+" at ")
	var mhz float64
	_, err := fmt.Sscanf(rate, "%f MHz", &mhz)
	return sameModel && err == nil && math.Abs(mhz*1000/float64(q.tscKHz)-1) <= 0.01
}

func (q *qemu) Boot(ctx context.Context, spec runtime.Spec, kernel runtime.Kernel) (runtime.VM, error) {
	if err := plugin.PrepareBoot(spec, kernel); err != nil {
		return nil, err
	}
	c := vmm.Command{Args: []string{"-kernel", plugin.Kernel, "-append", q.kernelArgs()}}
	if kernel.Initrd != "" {
		c.Args = append(c.Args, "-initrd", plugin.Initrd)
	}
	return q.start(ctx, spec, c)
}

func (q *qemu) Restore(ctx context.Context, spec runtime.Spec, state string) (runtime.VM, error) {
	if err := plugin.PrepareRestore(spec, state); err != nil {
		return nil, err
	}
	c := vmm.Command{Info: vmm.Info{Restored: true}, Args: []string{"-incoming", "file:" + plugin.State}}
	if q.version.Before(fileVersion) {
		// os.Open would poll the file, which holds up the whole program while a
		// FUSE server does not answer.
		fd, err := unix.Open(state, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, &os.PathError{Op: "open", Path: state, Err: err}
		}
		file := os.NewFile(uintptr(fd), state)
		defer file.Close()
		c.Args, c.Files = []string{"-incoming", "fd:4"}, []*os.File{file}
	}
	return q.start(ctx, spec, c)
}

// start completes c, whose files count from descriptor 4, and returns when the guest runs.
func (q *qemu) start(ctx context.Context, spec runtime.Spec, c vmm.Command) (runtime.VM, error) {
	socket, err := vmm.Listen(spec.Dir, socketName)
	if err != nil {
		return nil, err
	}
	c.Runtime, c.MemoryBytes = name, plugin.MemoryBytes(spec)
	c.Dir, c.Net, c.Path, c.IgnoresSIGPIPE = spec.Dir, spec.Net, q.binary, true
	c.Args = append(q.machineArgs(spec), c.Args...)
	c.Files = append([]*os.File{socket}, c.Files...)
	process, err := vmm.Start(c)
	socket.Close()
	if err != nil {
		return nil, err
	}
	v, err := q.connect(ctx, process)
	if err == nil {
		err = v.awaitRunning(ctx)
	}
	if err == nil {
		err = spec.Net.Activate()
	}
	if err != nil {
		_ = process.Stop()
		return nil, err
	}
	return v, nil
}

func (q *qemu) Attach(ctx context.Context, dir string) (runtime.VM, error) {
	process, err := vmm.Attach(dir, name)
	if err != nil {
		return nil, err
	}
	v, err := q.connect(ctx, process)
	if err != nil {
		return nil, err
	}
	return v, nil
}
