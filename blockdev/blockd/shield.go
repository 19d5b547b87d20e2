package blockd

import (
	"log/slog"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// shield readies the process for a host that is short of memory. Every VM on the
// node dies with it, and write-back waits for it, so it is never chosen to be killed
// and its own allocations never wait for write-back. A container may refuse either.
func shield() {
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0); err != nil {
		slog.Warn("the block server is not shielded from the OOM killer", "error", err)
	}
	// The flag belongs to a thread, and new threads inherit it.
	if _, _, errno := syscall.AllThreadsSyscall6(unix.SYS_PRCTL, unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0, 0); errno != 0 {
		slog.Warn("the block server is not marked as an I/O flusher", "error", errno)
	}
}
