package machine

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"syscall"
)

// protectSelf prepares this process to live as long as the guest. It leaves
// oom_score_adj alone: the OOM killer never picks PID 1, whereas an adjustment
// would pass to every command.
func protectSelf() error {
	// Caught rather than ignored, because commands would inherit that.
	signal.Notify(make(chan os.Signal, 1),
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGABRT, syscall.SIGPIPE,
		syscall.SIGILL, syscall.SIGTRAP, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGSTKFLT, syscall.SIGSYS)
	syscall.Umask(0o022)
	debug.SetGCPercent(-1)
	paceCollector(struct{}{})
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 16, Max: 1 << 20}); err != nil {
		return fmt.Errorf("raise the limit of open files: %w", err)
	}
	return nil
}

// paceCollector lets the heap double between collections, by moving the memory
// limit after each. GOGC would do the same, but also collects every two
// minutes, which dirties the pages of an idle guest.
func paceCollector(struct{}) {
	const floor = 16 << 20
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	debug.SetMemoryLimit(floor + 2*int64(samples[0].Value.Uint64()+samples[1].Value.Uint64()))
	runtime.AddCleanup(new(*byte), paceCollector, struct{}{})
}
