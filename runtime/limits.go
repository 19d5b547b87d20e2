package runtime

import (
	"errors"

	"github.com/prometheus/procfs"

	"aenv/runtime/internal/cgroup"
)

// CheckLimits returns the version of the cgroups that limit confined VMMs, or says
// why this host has none for them. They then run without limits.
func CheckLimits() (version int, err error) {
	group, err := cgroup.New()
	if err != nil {
		return 0, err
	}
	if group.Unified {
		return 2, nil
	}
	return 1, nil
}

// HostMemory returns how many bytes are available to further VMs, out of how many.
// It goes by the host, or by a cgroup above the VMMs if that is tighter.
func HostMemory() (available, total int64, err error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, 0, err
	}
	info, err := proc.Meminfo()
	if err != nil || info.MemAvailableBytes == nil || info.MemTotalBytes == nil {
		return 0, 0, errors.Join(errors.New("cannot read the host's memory"), err)
	}
	available, total = int64(*info.MemAvailableBytes), int64(*info.MemTotalBytes)
	for _, group := range cgroup.Ancestors() {
		if room, limit, limited := group.Room(); limited {
			available, total = min(available, room), min(total, limit)
		}
	}
	return available, total, nil
}
