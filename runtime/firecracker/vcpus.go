package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
)

// Firecracker waits 30 s for a vCPU, which may be waiting for a page from the store.
// Once it has given up, it takes each of that vCPU's answers for the answer to a later
// request, and refuses those that do not match. The vCPU obeys them all the same, so
// a request that is repeated succeeds in the end.
var outOfStep = regexp.MustCompile(`Failed to message the vCPUs|Vcpu is in unexpected state`)

const maxRepeats = 1024

var errOutOfStep = errors.New("firecracker has lost track of its vCPUs, so this guest can run on but not be captured")

// insist repeats a request for as long as the vCPUs' answers are out of step. They
// are given the time to answer first.
func (v *vm) insist(ctx context.Context, request func() error) error {
	for range maxRepeats {
		if err := request(); err == nil || !outOfStep.MatchString(err.Error()) {
			return err
		}
		if err := v.awaitVCPUs(ctx); err != nil {
			return err
		}
	}
	return errOutOfStep
}

func (v *vm) Freeze(ctx context.Context) error {
	if v.lost {
		return errOutOfStep
	}
	if err := v.awaitVCPUs(ctx); err != nil {
		return err
	}
	return v.insist(ctx, func() error { return v.api.setState(ctx, models.VMStatePaused) })
}

func (v *vm) Thaw(ctx context.Context) error {
	err := v.insist(ctx, func() error { return v.api.setState(ctx, models.VMStateResumed) })
	if errors.Is(err, errOutOfStep) {
		v.lost = true
		return nil
	}
	return err
}

// awaitVCPUs returns once it has seen that no vCPU is stuck in the host's kernel.
func (v *vm) awaitVCPUs(ctx context.Context) error {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", v.PID())) // the pattern is sound
	for _, thread := range threads {
		for first := waitingSince(thread); first != "" && waitingSince(thread) == first; {
			select {
			case <-time.After(time.Millisecond):
			case <-ctx.Done():
				return fmt.Errorf("a vCPU waits for its memory: %w", ctx.Err())
			}
		}
	}
	return nil
}

// waitingSince returns the count of context switches of a vCPU that no signal would
// wake, and nothing for any other thread.
func waitingSince(statusFile string) string {
	text, _ := os.ReadFile(statusFile) // a thread that is gone does not wait
	status := string(text)
	if !strings.HasPrefix(status, "Name:\tfc_vcpu") || !strings.Contains(status, "\nState:\tD") {
		return ""
	}
	_, switches, _ := strings.Cut(status, "\nvoluntary_ctxt_switches:")
	return switches
}
