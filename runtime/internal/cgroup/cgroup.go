// Package cgroup limits the CPU, memory and threads of one VMM, on cgroup v1 or v2.
package cgroup

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	prefix = "aenv-"
	// maxThreads is enough for 32 vCPUs and QEMU's I/O workers.
	maxThreads = 256
	// period is the kernel's default, in microseconds.
	period = 100_000
)

// Group names a directory for each controller. On v2 they are the same.
type Group struct {
	Memory  string `json:"memory"`
	CPU     string `json:"cpu"`
	PIDs    string `json:"pids"`
	Unified bool   `json:"unified"`
}

// New names a group that does not exist yet, or says why this host allows none.
func New() (Group, error) {
	p, err := parent()
	if err != nil {
		return Group{}, err
	}
	return p.child(), nil
}

func (g Group) child() Group {
	name := fmt.Sprint(prefix, time.Now().Unix(), "-", rand.Text()[:10])
	return Group{filepath.Join(g.Memory, name), filepath.Join(g.CPU, name), filepath.Join(g.PIDs, name), g.Unified}
}

func (g Group) dirs() []string {
	return slices.Compact(slices.Sorted(slices.Values([]string{g.Memory, g.CPU, g.PIDs})))
}

// Create makes the group, with only its threads limited.
func (g Group) Create() error {
	for _, dir := range g.dirs() {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	return write(g.PIDs, "pids.max", maxThreads)
}

// Adopt makes a child of the calling thread begin in the group, which spares the
// global lock that moving a process takes. The thread must not be used again.
// Call done once the child has started.
func (g Group) Adopt(child *syscall.SysProcAttr) (done func(), err error) {
	if !g.Unified {
		for _, dir := range g.dirs() {
			err = errors.Join(err, write(dir, "tasks", 0))
		}
		return func() {}, err
	}
	dir, err := os.Open(g.Memory)
	if err != nil {
		return nil, err
	}
	child.UseCgroupFD, child.CgroupFD = true, int(dir.Fd())
	return func() { dir.Close() }, nil
}

// Limit allows the time of so many CPUs, and so much memory.
func (g Group) Limit(cpus float64, memoryBytes int64) error {
	file := "cpu.cfs_quota_us"
	if g.Unified {
		file = "cpu.max"
	}
	err := write(g.CPU, file, int(cpus*period))
	if !g.Unified && errors.Is(err, syscall.EINVAL) {
		err = nil // a group above has a lower limit
	}
	return errors.Join(err, g.LimitMemory(memoryBytes))
}

// LimitMemory changes only the limit of memory.
func (g Group) LimitMemory(bytes int64) error {
	if g.Unified {
		return write(g.Memory, "memory.max", bytes)
	}
	return write(g.Memory, "memory.limit_in_bytes", bytes)
}

// OutOfMemory reports whether the kernel has killed a member for lack of memory,
// in the group or on the host.
func (g Group) OutOfMemory() bool {
	file := "memory.oom_control"
	if g.Unified {
		file = "memory.events"
	}
	return field(g.Memory, file, "oom_kill") > 0
}

// Room returns how much more memory the group's own limit allows, counting
// file pages as free. It reports false if there is no limit.
func (g Group) Room() (room, limit int64, limited bool) {
	limitFile, usageFile, subtree := "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
	if g.Unified {
		limitFile, usageFile, subtree = "memory.max", "memory.current", ""
	}
	const unlimited = 1 << 62
	if limit = field(g.Memory, limitFile, ""); limit <= 0 || limit >= unlimited {
		return 0, 0, false
	}
	files := field(g.Memory, "memory.stat", subtree+"inactive_file") + field(g.Memory, "memory.stat", subtree+"active_file")
	return limit - field(g.Memory, usageFile, "") + files, limit, true
}

// Remove waits a moment for the last member to leave. An absent group is no error.
func (g Group) Remove() (err error) {
	for _, dir := range g.dirs() {
		failure := syscall.Rmdir(dir)
		for wait := time.Millisecond; errors.Is(failure, syscall.EBUSY) && wait < 2*time.Second; wait *= 2 {
			time.Sleep(wait)
			failure = syscall.Rmdir(dir)
		}
		if failure != nil && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, &fs.PathError{Op: "remove", Path: dir, Err: failure})
		}
	}
	return err
}

func write(dir, name string, value any) error {
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = fmt.Fprint(file, value)
	return errors.Join(err, file.Close())
}

// field returns the number after a key, or without one the file's only number. It
// is zero if there is none.
func field(dir, name, key string) (n int64) {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	for line := range strings.Lines(string(data)) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			if _, err := fmt.Sscan(rest, &n); err == nil {
				return n
			}
		}
	}
	return 0
}
