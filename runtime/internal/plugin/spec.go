// Package plugin holds the rules that all runtime plug-ins share.
package plugin

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"aenv/runtime"
)

// The limits of a Spec.
const (
	MaxCPUs      = 32
	MaxDisks     = 6
	MinMemoryMiB = 64
	MaxMemoryMiB = 1 << 20
)

// Names in a VM's directory. A VMM sees its files only under these, so a
// capture restores in any directory.
const (
	Memory = "memory"
	State  = "state"
	Kernel = "kernel"
	Initrd = "initrd"
)

// Disk is the name of the disk with the given index.
func Disk(index int) string { return fmt.Sprintf("disk%d", index) }

// MemoryBytes is the size of the guest's RAM.
func MemoryBytes(spec runtime.Spec) int64 { return int64(spec.MemoryMiB) << 20 }

// PrepareBoot checks the arguments of Boot and links the files into spec.Dir.
func PrepareBoot(spec runtime.Spec, kernel runtime.Kernel) error {
	if err := prepare(spec); err != nil {
		return err
	}
	_, err := link(spec.Dir, Kernel, kernel.Image)
	if err == nil && kernel.Initrd != "" {
		_, err = link(spec.Dir, Initrd, kernel.Initrd)
	}
	return err
}

// PrepareRestore checks the arguments of Restore and links the files into spec.Dir.
func PrepareRestore(spec runtime.Spec, state string) error {
	if err := prepare(spec); err != nil {
		return err
	}
	_, err := link(spec.Dir, State, state)
	return err
}

func prepare(spec runtime.Spec) error {
	switch {
	case spec.CPUs < 1 || spec.CPUs > MaxCPUs:
		return fmt.Errorf("a VM has 1 to %d CPUs, not %d", MaxCPUs, spec.CPUs)
	case spec.MemoryMiB < MinMemoryMiB || spec.MemoryMiB > MaxMemoryMiB:
		return fmt.Errorf("a VM has %d to %d MiB of memory, not %d", MinMemoryMiB, MaxMemoryMiB, spec.MemoryMiB)
	case len(spec.Disks) < 1 || len(spec.Disks) > MaxDisks:
		return fmt.Errorf("a VM has 1 to %d disks, not %d", MaxDisks, len(spec.Disks))
	case spec.Net == nil:
		return errors.New("a VM needs a network namespace")
	case spec.Dir == "":
		return errors.New("a VM needs a directory")
	}
	memory, err := link(spec.Dir, Memory, spec.Memory)
	if err != nil {
		return err
	}
	if !memory.Mode().IsRegular() || memory.Size() != MemoryBytes(spec) {
		return fmt.Errorf("memory %s must be a regular file of %d bytes, but has %d", spec.Memory, MemoryBytes(spec), memory.Size())
	}
	for i, disk := range spec.Disks {
		if _, err := link(spec.Dir, Disk(i), disk); err != nil {
			return err
		}
	}
	return nil
}

func link(dir, name, target string) (fs.FileInfo, error) {
	info, err := os.Stat(target)
	if err == nil {
		target, err = filepath.Abs(target)
	}
	if err == nil {
		err = os.Symlink(target, filepath.Join(dir, name))
	}
	if err != nil {
		return nil, fmt.Errorf("the VM's %s: %w", name, err)
	}
	return info, nil
}

// PrepareCapture checks that neither file exists, and makes the paths absolute.
func PrepareCapture(to *runtime.Capture) error {
	for _, path := range []*string{&to.State, &to.Memory} {
		abs, err := filepath.Abs(*path)
		if err != nil {
			return err
		}
		if _, err := os.Lstat(abs); err == nil {
			return fmt.Errorf("capture into %s: %w", abs, fs.ErrExist)
		}
		*path = abs
	}
	return nil
}

// ErrRunning refuses a capture or a dump of a VM that is not frozen.
var ErrRunning = errors.New("the VM is not frozen")
