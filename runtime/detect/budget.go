package detect

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// cpuBudget is the CPU time that a kernel gets to boot in. It grows with the
// cost of a function call, which is many times higher where the host is itself
// emulated, as is the cost of its guests.
func cpuBudget() time.Duration {
	const (
		least     = 4 * time.Second
		most      = 3 * time.Minute
		depth     = 18
		usualCall = 1.5 // nanoseconds
	)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	budget := most
	for range 3 {
		start := cpuTime(unix.CLOCK_THREAD_CPUTIME_ID)
		usual := usualCall * float64(callTree(depth))
		slowness := float64(cpuTime(unix.CLOCK_THREAD_CPUTIME_ID)-start) / usual
		budget = min(budget, time.Duration(slowness*float64(least)))
	}
	return max(budget, least)
}

// callTree returns the number of calls that it made.
//
//go:noinline
func callTree(depth int) int {
	if depth == 0 {
		return 1
	}
	return 1 + callTree(depth-1) + callTree(depth-1)
}

// processClock is what clock_getcpuclockid returns.
func processClock(pid int) int32 { return ^int32(pid)<<3 | 2 }

// cpuTime is zero for a process that is gone.
func cpuTime(clock int32) time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(clock, &t)
	return time.Duration(t.Nano())
}
