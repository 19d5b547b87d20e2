package machine

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"aenv/internal/wait"
	"aenv/server/internal/fault"
)

// ErrSilent means that a restored guest has had its chance to answer, and has not.
var ErrSilent = fault.New(fault.ErrConflict, "the guest is the cause: it runs, but its daemon does not answer; it may have changed its network or firewall")

const (
	// A restored guest has these shares of Host.Timeout to accept a connection, and to answer.
	acceptShare, answerShare = 30, 2
	silenceTick              = 250 * time.Millisecond
)

// blameIfSilent returns ErrSilent once the guest has used up its time, or nil when ctx ends.
// Time that it waits for storage, for a CPU or for the node's lease does not count.
func (m *Machine) blameIfSilent(ctx context.Context) error {
	var own, waited time.Duration
	for wait.For(ctx, silenceTick) {
		before := waited
		waited = waitedForCPU(m.vm.PID())
		if harm, err := m.harm(); err == nil && !harm.Waiting && !m.host.tethers.holds(m) {
			own += max(0, silenceTick-max(0, waited-before))
		}
		if own > m.host.Timeout/answerShare || own > m.host.Timeout/acceptShare && !m.accepted.Load() {
			return ErrSilent
		}
	}
	return nil
}

// waitedForCPU adds up the time that a process's threads have been ready but not running.
func waitedForCPU(pid int) (total time.Duration) {
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	for _, file := range files {
		var ran, waited time.Duration
		text, _ := os.ReadFile(file) // threads come and go
		_, _ = fmt.Sscan(string(text), &ran, &waited)
		total += waited
	}
	return total
}
