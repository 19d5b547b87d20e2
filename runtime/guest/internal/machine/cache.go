package machine

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/control"
)

const (
	cgroups = "/sys/fs/cgroup"
	// sharedGroup is charged with the cache that a template was given. All its
	// sandboxes map the same pages of the host, so giving those back would gain nothing.
	sharedGroup = cgroups + "/aenv-shared"

	// readAheadStep is no more than the kernel reads for one call.
	readAheadStep = 128 << 10

	reclaimEvery = time.Minute
	keptCache    = 32 << 20
	maxRest      = 32 // rounds
)

// KernelInfo returns the physical address of the kernel's description of its own structures.
func (*Machine) KernelInfo() (address int64, err error) {
	text, err := os.ReadFile("/sys/kernel/vmcoreinfo")
	if err == nil {
		_, err = fmt.Sscanf(string(text), "0x%x", &address)
	}
	return address, err
}

// Preload reads files into the cache, until all that was ever preloaded comes to the
// budget or memory runs short. It returns by how much that cache has grown.
func (*Machine) Preload(files []control.File, budget int64) (grown int64, err error) {
	err = errors.Join(os.WriteFile(cgroups+"/cgroup.subtree_control", []byte("+memory"), 0), os.MkdirAll(sharedGroup, 0o755))
	if err == nil {
		err = os.WriteFile(sharedGroup+"/cgroup.procs", []byte("1"), 0)
	}
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, os.WriteFile(cgroups+"/cgroup.procs", []byte("1"), 0)) }()
	var memory unix.Sysinfo_t
	before, asked := sharedBytes(), int64(0)
	for i, f := range files {
		if i%64 == 0 || asked > 1<<20 {
			if asked = 0; sharedBytes() >= budget || unix.Sysinfo(&memory) != nil || memory.Freeram < memory.Totalram/8 {
				break
			}
		}
		asked += preload(f)
	}
	debug.FreeOSMemory() // or every sandbox would collect this garbage for itself
	return max(0, sharedBytes()-before), nil
}

// preload passes over what it cannot read, and returns how much it has asked for.
func preload(f control.File) (asked int64) {
	// A path alone opens no device and waits for no FIFO, whatever is mounted there now.
	place, err := os.OpenFile(f.Path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return 0
	}
	defer place.Close()
	if info, err := place.Stat(); err != nil || !info.Mode().IsRegular() && !info.IsDir() {
		return 0
	}
	file, err := os.Open(fdPath(place))
	if err != nil {
		return 0
	}
	defer file.Close()
	if len(f.Ranges) == 0 {
		_, _ = file.Readdirnames(0)
	}
	fd, one := int(file.Fd()), make([]byte, 1)
	_ = unix.Fadvise(fd, 0, 0, unix.FADV_RANDOM)
	for _, r := range f.Ranges {
		end := r.Offset + r.Length
		for off := r.Offset; off < end; off += readAheadStep {
			_ = unix.Fadvise(fd, off, min(readAheadStep, end-off), unix.FADV_WILLNEED)
		}
		for off := r.Offset; off < end; off += readAheadStep { // waits for each
			_, _ = unix.Pread(fd, one, min(off+readAheadStep, end)-1)
		}
		asked += r.Length
	}
	return asked
}

func sharedBytes() int64 {
	text, _ := os.ReadFile(sharedGroup + "/memory.current") // a template that was not warmed has none
	n, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return n
}

// ReturnIdleCache runs for ever. It has the kernel free its least used file cache,
// which the balloon then reports to the host.
func (*Machine) ReturnIdleCache() {
	var policy reclaimer
	for range time.Tick(reclaimEvery) {
		text, _ := os.ReadFile("/proc/vmstat") // without it there seems to be no cache
		pages := func(name string) int64 {
			_, rest, _ := strings.Cut(string(text), "\n"+name+" ")
			digits, _, _ := strings.Cut(rest, "\n")
			n, _ := strconv.ParseInt(digits, 10, 64)
			return n * int64(os.Getpagesize())
		}
		own := pages("nr_inactive_file") + pages("nr_active_file") - sharedBytes()
		if n := policy.next(own, pages("workingset_refault_file")); n > 0 {
			// The kernel refuses the last if it could free only part.
			_ = os.WriteFile(sharedGroup+"/memory.min", []byte("max"), 0)
			_ = os.WriteFile(cgroups+"/memory.reclaim", strconv.AppendInt(nil, n, 10), 0)
			_ = os.WriteFile(sharedGroup+"/memory.min", []byte("0"), 0)
		}
	}
}

// reclaimer takes half of the cache that has stood for a round. If the guest reads
// much of that again, it rests for twice as long as the last time.
type reclaimer struct {
	cache, refaulted int64 // at the last round
	taken            int64 // in the last round
	rest, resting    int
}

// next is given the bytes of the guest's own cache and of all refaults so far, and
// returns how much to free.
func (r *reclaimer) next(cache, refaulted int64) int64 {
	if r.taken > 0 && refaulted-r.refaulted > r.taken/8 {
		r.rest = min(max(2, 2*r.rest), maxRest)
		r.resting = r.rest
	} else if r.taken > 0 {
		r.rest = 0
	}
	idle := min(cache, r.cache) - keptCache
	if r.taken = 0; r.resting > 0 {
		r.resting--
	} else if idle > keptCache/8 {
		r.taken = max(idle/2, min(idle, keptCache))
	}
	r.cache, r.refaulted = cache-r.taken, refaulted
	return r.taken
}
