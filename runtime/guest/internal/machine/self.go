package machine

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync/atomic"
	"syscall"
	"time"
)

// protectSelf prepares this process to live as long as the guest. It leaves
// oom_score_adj alone: the OOM killer never picks PID 1, whereas an adjustment
// would pass to every command.
func protectSelf() error {
	if err := catchSignals(); err != nil {
		return err
	}
	syscall.Umask(0o022)
	debug.SetGCPercent(-1)
	paceCollector(struct{}{})
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 16, Max: 1 << 20}); err != nil {
		return fmt.Errorf("raise the limit of open files: %w", err)
	}
	return nil
}

// releasing is set while a collection is scheduled.
var releasing atomic.Bool

// paceCollector lets the heap double between collections, by moving the memory
// limit after each. GOGC would do the same, but also collects every two
// minutes, which dirties the pages of an idle guest. Only a large heap is
// collected by the clock, to give the memory of a burst back.
func paceCollector(struct{}) {
	const floor = 16 << 20
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	live, stacks := int64(samples[0].Value.Uint64()), int64(samples[1].Value.Uint64())
	debug.SetMemoryLimit(floor + 2*(live+stacks))
	if live > floor/2 && releasing.CompareAndSwap(false, true) {
		time.AfterFunc(10*time.Second, func() {
			releasing.Store(false)
			debug.FreeOSMemory()
		})
	}
	runtime.AddCleanup(new(*byte), paceCollector, struct{}{})
}
