package process

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// spareGroups is how many empty groups wait for a command. Reusing one is far
// cheaper than making one.
const spareGroups = 8

// groups gives each command a cgroup, which holds all its descendants whatever
// sessions they start.
type groups struct {
	dir string // empty if there are none

	mu     sync.Mutex
	made   int
	spare  []*group
	unused []*group // their commands have ended, and other processes have not
}

type group struct {
	path       string
	fd, events int
	// spoilt keeps it from reuse. Some kernels kill what is cloned into a group once killed.
	spoilt bool
}

// take returns an empty group, or nil if the guest has none to give.
func (gs *groups) take() *group {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if len(gs.spare) == 0 {
		gs.sweep()
	}
	if last := len(gs.spare) - 1; last >= 0 {
		g := gs.spare[last]
		gs.spare = gs.spare[:last]
		return g
	}
	if gs.dir == "" {
		return nil
	}
	gs.made++
	g := &group{path: filepath.Join(gs.dir, strconv.Itoa(gs.made)), fd: -1, events: -1}
	err := os.MkdirAll(g.path, 0o755)
	if err == nil {
		g.fd, err = unix.Open(g.path, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err == nil {
		g.events, err = unix.Openat(g.fd, "cgroup.events", unix.O_CLOEXEC, 0)
	}
	if err != nil {
		g.remove()
		return nil
	}
	return g
}

// release takes back the group, if any, of a command that has ended.
func (gs *groups) release(g *group) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if g != nil && !gs.recycle(g) {
		gs.unused = append(gs.unused, g)
	}
}

// sweep needs mu.
func (gs *groups) sweep() { gs.unused = slices.DeleteFunc(gs.unused, gs.recycle) }

// recycle reports whether g was empty, and is now spare or gone. It needs mu.
func (gs *groups) recycle(g *group) bool {
	var events [64]byte
	n, err := unix.Pread(g.events, events[:], 0)
	switch {
	case err == nil && bytes.Contains(events[:n], []byte("populated 1")):
		return false
	case err != nil || g.spoilt || len(gs.spare) == spareGroups:
		g.remove()
	default:
		gs.spare = append(gs.spare, g)
	}
	return true
}

// anyLeft reports whether a process has outlived its command.
func (gs *groups) anyLeft() bool {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	gs.sweep()
	return len(gs.unused) > 0
}

// foreign lists the groups that containers and services have beside those of commands, if they hold a process.
func (gs *groups) foreign() (dirs []string) {
	files, _ := filepath.Glob(filepath.Join(filepath.Dir(gs.dir), "*", "cgroup.events")) // without them, none is seen
	for _, file := range files {
		// systemd puts the daemon into init.scope.
		if dir := filepath.Dir(file); dir != gs.dir && filepath.Base(dir) != "init.scope" {
			if events, _ := os.ReadFile(file); bytes.Contains(events, []byte("populated 1")) {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}

// cpuTime is what the processes of some groups have used.
func cpuTime(dirs []string) (total time.Duration) {
	for _, dir := range dirs {
		var used time.Duration
		stat, _ := os.ReadFile(filepath.Join(dir, "cpu.stat")) // without it, none is seen
		_, _ = fmt.Fscanf(strings.NewReader(string(stat)), "usage_usec %d", &used)
		total += used * time.Microsecond
	}
	return total
}

// kill ends every process of the group, where the kernel can.
func (g *group) kill() {
	if fd, err := unix.Openat(g.fd, "cgroup.kill", unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.Write(fd, []byte("1")) // the process group is signalled all the same
		unix.Close(fd)
	}
}

func (g *group) remove() {
	unix.Close(g.events)
	unix.Close(g.fd)
	_ = unix.Rmdir(g.path) // a command may have made groups in it
}
