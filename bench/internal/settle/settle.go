// Package settle gives every sample the same host to start on.
package settle

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	idleWindow  = 200 * time.Millisecond
	idleWindows = 10
	// idleTicks is the CPU time, in hundredths of a second, of a window that counts as idle.
	idleTicks = 2
	// freeBytes exceeds what one sandbox's start or capture allocates.
	freeBytes = 512 << 20
)

// CPU lets one measurement's aftermath end before the next begins, on
// either side. It gives up after two seconds.
func CPU() {
	for range idleWindows {
		before := busyTicks()
		if time.Sleep(idleWindow); busyTicks()-before <= idleTicks {
			return
		}
	}
}

func busyTicks() int64 {
	var user, nice, system int64
	stat, _ := os.ReadFile("/proc/stat") // without it every window counts as idle
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d", &user, &nice, &system)
	return user + nice + system
}

// PageCache empties it, so that the host's free memory moves only with what follows.
func PageCache() error {
	unix.Sync()
	return os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0)
}

// Memory touches and frees some memory, which the kernel hands out first. A host
// that is itself a VM may give idle free memory back to its hypervisor, and then
// takes several times longer to allocate, for whichever side happens to meet it.
func Memory() {
	if memory, err := unix.Mmap(-1, 0, freeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err == nil {
		_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
		_ = unix.Madvise(memory, unix.MADV_POPULATE_WRITE)
		_ = unix.Munmap(memory)
	}
}
