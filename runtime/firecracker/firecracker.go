// Package firecracker runs VMs on stock Firecracker.
package firecracker

import (
	"context"
	"fmt"

	"aenv/runtime"
	"aenv/runtime/internal/plugin"
	"aenv/runtime/internal/vmm"
)

const (
	name       = "firecracker"
	socketName = "api.sock"
)

// Releases of 1.14 misplace the changed pages of guests above 3 GiB.
var minVersion = plugin.Version{1, 15, 0}

// Config selects a Firecracker.
type Config struct {
	// Binary defaults to firecracker on PATH.
	Binary string
}

type firecracker struct {
	binary   string
	identity runtime.Identity
	holes    holeProbe
}

// New checks the binary and returns the plug-in. It does not check that KVM works.
func New(ctx context.Context, config Config) (runtime.Runtime, error) {
	binary, err := plugin.FindBinary(config.Binary, name)
	if err != nil {
		return nil, fmt.Errorf("find Firecracker: %w", err)
	}
	version, err := plugin.AskVersion(ctx, binary, "--version")
	if err != nil {
		return nil, err
	}
	if version.Before(minVersion) {
		return nil, fmt.Errorf("%s is Firecracker %s, and %s or later is needed", binary, version, minVersion)
	}
	format, err := plugin.AskVersion(ctx, binary, "--snapshot-version")
	if err != nil {
		return nil, err
	}
	cpu, err := plugin.HostCPU()
	if err != nil {
		return nil, err
	}
	return &firecracker{binary: binary, identity: runtime.Identity{
		Runtime: name,
		Version: version.String(),
		Model:   fmt.Sprintf("snapshot/%s kvm serial virtio-blk virtio-net", format),
		CPU:     cpu,
	}}, nil
}

func (f *firecracker) Identity() runtime.Identity { return f.identity }

// CanRestore accepts any release that has the same snapshot format.
func (f *firecracker) CanRestore(captured runtime.Identity) error {
	switch here := f.identity; {
	case captured.Runtime != here.Runtime:
		return plugin.Mismatch("the runtime", captured.Runtime, here.Runtime)
	case captured.Model != here.Model:
		return plugin.Mismatch("Firecracker", captured.Version+" "+captured.Model, here.Version+" "+here.Model)
	case captured.CPU != here.CPU:
		return plugin.Mismatch("the CPU", captured.CPU, here.CPU)
	}
	return nil
}

func (f *firecracker) Boot(ctx context.Context, spec runtime.Spec, kernel runtime.Kernel) (runtime.VM, error) {
	if err := plugin.PrepareBoot(spec, kernel); err != nil {
		return nil, err
	}
	return f.start(spec, false, func(a *api) error { return a.boot(ctx, spec, kernel) })
}

func (f *firecracker) Restore(ctx context.Context, spec runtime.Spec, state string) (runtime.VM, error) {
	if err := plugin.PrepareRestore(spec, state); err != nil {
		return nil, err
	}
	return f.start(spec, true, func(a *api) error { return a.load(ctx) })
}

func (f *firecracker) start(spec runtime.Spec, restored bool, launch func(*api) error) (runtime.VM, error) {
	process, err := vmm.Start(vmm.Command{
		Info: vmm.Info{Runtime: name, MemoryBytes: plugin.MemoryBytes(spec), Restored: restored},
		Dir:  spec.Dir,
		Net:  spec.Net,
		Path: f.binary,
		Args: []string{"--api-sock", socketName},
	})
	if err != nil {
		return nil, err
	}
	v := &vm{Process: process, api: newAPI(process), holes: &f.holes}
	if err = launch(v.api); err == nil {
		err = spec.Net.Activate()
	}
	if err != nil {
		_ = process.Stop()
		return nil, err
	}
	return v, nil
}

func (f *firecracker) Attach(_ context.Context, dir string) (runtime.VM, error) {
	process, err := vmm.Attach(dir, name)
	if err != nil {
		return nil, err
	}
	return &vm{Process: process, api: newAPI(process), holes: &f.holes, diffTaken: true}, nil
}
