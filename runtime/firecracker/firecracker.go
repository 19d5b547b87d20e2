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
	// Jailer is its jailer; see FindJailer.
	Jailer string
	// Unconfined runs it as root, without a jail or limits.
	Unconfined bool
}

type firecracker struct {
	binary   string
	jail     *vmm.Jail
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
	var jail *vmm.Jail
	if !config.Unconfined {
		if jail, err = newJail(ctx, config, binary); err != nil {
			return nil, err
		}
	}
	return &firecracker{binary: binary, jail: jail, identity: runtime.Identity{
		Runtime: name,
		Version: version.String(),
		Model:   fmt.Sprintf("snapshot/%s kvm serial virtio-blk virtio-net virtio-balloon", format),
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

func (f *firecracker) Attach(_ context.Context, dir string) (runtime.VM, error) {
	process, err := vmm.Attach(dir, name)
	if err != nil {
		return nil, err
	}
	return &vm{Process: process, api: newAPI(process), holes: &f.holes, diffTaken: true}, nil
}
