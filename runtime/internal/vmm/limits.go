package vmm

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"aenv/runtime/internal/cgroup"
)

const (
	groupName = "cgroup.json"
	// deviceCPUs is the CPU time that a VMM gets beside its vCPUs'.
	deviceCPUs = 0.5
)

// createGroup records a cgroup in dir, and then makes it. It returns nil if the
// host allows none.
func createGroup(dir string) (*cgroup.Group, error) {
	group, unavailable := cgroup.New()
	if unavailable != nil {
		return nil, nil //nolint:nilerr // runtime.CheckLimits tells the operator.
	}
	data, err := json.Marshal(group)
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, groupName), data, 0o600)
	}
	if err != nil {
		return nil, err
	}
	return &group, group.Create()
}

// readGroup returns nil unless dir has a whole record of one.
func readGroup(dir string) (group *cgroup.Group, err error) {
	data, err := os.ReadFile(filepath.Join(dir, groupName))
	if errors.Is(err, fs.ErrNotExist) || err == nil && !json.Valid(data) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return group, json.Unmarshal(data, &group)
}

func removeGroup(dir string) error {
	group, err := readGroup(dir)
	if group == nil || err != nil {
		return err
	}
	return group.Remove()
}

// Size is what a VMM is about to run.
type Size struct {
	CPUs        int
	MemoryBytes int64
	// Overhead is the memory that the VMM may use beside its guest's.
	Overhead int64
	Restored bool
}

// Assign records the VM that the process runs from now on, and limits it to that.
func (p *Process) Assign(s Size) error {
	// Page tables and KVM's own records grow with the guest.
	p.MemoryBytes, p.MemoryLimit, p.Restored = s.MemoryBytes, s.MemoryBytes+s.MemoryBytes/32+s.Overhead, s.Restored
	if p.group != nil {
		if err := p.group.Limit(float64(s.CPUs)+deviceCPUs, p.MemoryLimit); err != nil {
			return fmt.Errorf("limit %s: %w", p.Runtime, err)
		}
	}
	return p.writeRecord()
}

// Writing runs f while the VMM may also hold a copy of its guest's memory in the
// page cache.
func (p *Process) Writing(f func() error) error {
	if p.group == nil {
		return f()
	}
	if err := p.group.LimitMemory(p.MemoryLimit + p.MemoryBytes); err != nil {
		return err
	}
	// If this fails the limit only stays higher.
	defer func() { _ = p.group.LimitMemory(p.MemoryLimit) }()
	return f()
}
