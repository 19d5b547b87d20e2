package sandbox

import (
	"fmt"
	"os"
	"time"
)

const (
	idleWindow  = 200 * time.Millisecond
	idleWindows = 10
	// idleTicks is the CPU time, in hundredths of a second, of a window that counts as idle.
	idleTicks = 2
)

// awaitIdle lets one measurement's aftermath end before the next begins, on
// either side. It gives up after two seconds.
func awaitIdle() {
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
