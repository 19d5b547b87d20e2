// Package hostinfo describes the machine that a node runs on.
package hostinfo

import (
	"errors"
	"math"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"aenv/server/api"
)

// Meter reads a host's state. Its methods may run concurrently.
type Meter struct {
	// Dirs are those whose file systems are reported.
	Dirs []string

	mu          sync.Mutex
	busy, total float64 // CPU seconds at the last call
}

// Read describes the host, but for what its sandboxes have been promised.
func (m *Meter) Read() (api.MachineInfo, api.NodeMetrics, error) {
	machine, metrics := api.MachineInfo{CPUArchitecture: runtime.GOARCH}, api.NodeMetrics{CPUCount: runtime.NumCPU()}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return machine, metrics, err
	}
	if cpus, err := proc.CPUInfo(); err == nil && len(cpus) > 0 { // not every kernel's can be parsed
		machine.CPUFamily, machine.CPUModel, machine.CPUModelName = cpus[0].CPUFamily, cpus[0].Model, cpus[0].ModelName
	}
	memory, memoryErr := proc.Meminfo()
	if memory.MemTotalBytes != nil && memory.MemAvailableBytes != nil {
		metrics.MemoryTotalBytes = int64(*memory.MemTotalBytes)
		metrics.MemoryUsedBytes = metrics.MemoryTotalBytes - int64(*memory.MemAvailableBytes)
	}
	stat, statErr := proc.Stat()
	metrics.CPUPercent = m.cpuPercent(stat.CPUTotal)
	metrics.Disks, err = m.disks()
	return machine, metrics, errors.Join(memoryErr, statErr, err)
}

func (m *Meter) cpuPercent(c procfs.CPUStat) int {
	busy := c.User + c.Nice + c.System + c.IRQ + c.SoftIRQ + c.Steal
	total := busy + c.Idle + c.Iowait
	m.mu.Lock()
	defer m.mu.Unlock()
	if total <= m.total {
		return 0
	}
	share := (busy - m.busy) / (total - m.total)
	m.busy, m.total = busy, total
	return int(math.Round(100 * max(0, min(1, share))))
}

func (m *Meter) disks() ([]api.NodeDisk, error) {
	mounts, err := procfs.GetMounts()
	if err != nil {
		return nil, err
	}
	disks := []api.NodeDisk{}
	for _, dir := range m.Dirs {
		var usage unix.Statfs_t
		if dir, err = filepath.EvalSymlinks(dir); err != nil || unix.Statfs(dir, &usage) != nil {
			continue // such as a bucket
		}
		disk := api.NodeDisk{TotalBytes: int64(usage.Blocks) * usage.Bsize, UsedBytes: int64(usage.Blocks-usage.Bfree) * usage.Bsize}
		for _, mount := range mounts {
			if len(mount.MountPoint) >= len(disk.MountPoint) && strings.HasPrefix(dir+"/", strings.TrimSuffix(mount.MountPoint, "/")+"/") {
				disk.MountPoint, disk.Device, disk.FilesystemType = mount.MountPoint, mount.Source, mount.FSType
			}
		}
		if !slices.ContainsFunc(disks, func(d api.NodeDisk) bool { return d.MountPoint == disk.MountPoint }) {
			disks = append(disks, disk)
		}
	}
	return disks, nil
}
