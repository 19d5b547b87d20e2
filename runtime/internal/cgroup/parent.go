package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

// parent is where groups are made. On v1 that is the node's own group, so that its
// limits hold for its VMMs too. On v2 a group with processes can have no limited
// children, so it is "aenv" in the nearest group above that can.
var parent = sync.OnceValues(func() (Group, error) {
	own, top, err := find()
	if err == nil && own.Unified {
		own, err = delegate(own.Memory, top)
	}
	if err != nil {
		return Group{}, err
	}
	trial := own.child()
	if err := errors.Join(trial.Create(), trial.Limit(1, 1<<30), trial.Remove()); err != nil {
		return Group{}, err
	}
	own.prune()
	return own, nil
})

// Ancestors are the groups whose limits of memory hold for VMMs.
var Ancestors = sync.OnceValue(func() (groups []Group) {
	own, top, _ := find() // without cgroups there are none
	if p, err := parent(); err == nil {
		own = p
	}
	for ; top != "" && strings.HasPrefix(own.Memory, top); own.Memory = filepath.Dir(own.Memory) {
		groups = append(groups, own)
	}
	return groups
})

// find returns this process's group, and the top of its memory hierarchy.
func find() (own Group, top string, err error) {
	self, err := procfs.Self()
	if err != nil {
		return own, "", err
	}
	memberships, err := self.Cgroups()
	if err != nil {
		return own, "", err
	}
	mounts, err := self.MountInfo()
	if err != nil {
		return own, "", err
	}
	// The controller "" is that of v2.
	locate := func(controller string) (dir, top string) {
		for _, m := range memberships {
			if !slices.Contains(m.Controllers, controller) && (controller != "" || m.HierarchyID != 0) {
				continue
			}
			for _, mount := range mounts {
				_, holds := mount.SuperOptions[controller]
				below, err := filepath.Rel(mount.Root, m.Path)
				if (mount.FSType == "cgroup" && holds || mount.FSType == "cgroup2" && controller == "") && err == nil && filepath.IsLocal(below) {
					dir, top = filepath.Join(mount.MountPoint, below), mount.MountPoint
				}
			}
		}
		return dir, top
	}
	own.Memory, top = locate("memory")
	own.CPU, _ = locate("cpu")
	own.PIDs, _ = locate("pids")
	if own.Memory == "" {
		own.Memory, top = locate("")
		own.CPU, own.PIDs, own.Unified = own.Memory, own.Memory, true
	}
	if own.Memory == "" || own.CPU == "" || own.PIDs == "" {
		return Group{}, "", errors.New("no cgroup hierarchy with the memory, cpu and pids controllers is mounted")
	}
	return own, top, nil
}

func delegate(dir, top string) (Group, error) {
	const controllers = "+memory +cpu +pids"
	for ; ; dir = filepath.Dir(dir) {
		err := write(dir, "cgroup.subtree_control", controllers)
		if dir == top && errors.Is(err, syscall.EBUSY) { // it is a container's, for the host's top is never busy
			err = errors.Join(vacate(dir), write(dir, "cgroup.subtree_control", controllers))
		}
		if err == nil {
			break
		}
		if dir == top {
			return Group{}, fmt.Errorf("no cgroup lets this process hand out the memory, cpu and pids controllers: %w", err)
		}
	}
	dir = filepath.Join(dir, "aenv")
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return Group{}, err
	}
	return Group{Memory: dir, CPU: dir, PIDs: dir, Unified: true}, write(dir, "cgroup.subtree_control", controllers)
}

// vacate moves a group's processes into a child, under the same limits.
func vacate(dir string) error {
	child := filepath.Join(dir, "node")
	if err := os.Mkdir(child, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	members, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	for pid := range strings.FieldsSeq(string(members)) {
		_ = write(child, "cgroup.procs", pid) // it may have exited, and if it stays that shows
	}
	return err
}

// prune removes the empty groups of nodes that are gone. The kernel refuses to
// remove others, and a young one may be waiting for its process.
func (g Group) prune() {
	for _, dir := range g.dirs() {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if made, ok := madeAt(entry.Name()); ok && time.Since(made) > time.Minute {
				_ = os.Remove(filepath.Join(dir, entry.Name()))
			}
		}
	}
}

// madeAt reads the time from a group's name.
func madeAt(name string) (time.Time, bool) {
	rest, ours := strings.CutPrefix(name, prefix)
	var seconds int64
	_, err := fmt.Sscanf(rest, "%d-", &seconds)
	return time.Unix(seconds, 0), ours && err == nil
}
