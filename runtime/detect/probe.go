package detect

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"aenv/runtime"
	"aenv/runtime/network"
)

var (
	// errKVM rules out KVM, whatever the VMM.
	errKVM = errors.New("/dev/kvm cannot run a stock kernel")
	// errBoot rules out one VMM.
	errBoot = errors.New("a trial boot on /dev/kvm failed")
	// errSetUp leaves the question open.
	errSetUp = errors.New("try /dev/kvm")
)

const (
	probeMiB   = 160
	probeTries = 3
	// A kernel without a root disk says this at the very end of its start-up,
	// and then reboots.
	lastWords = "Unable to mount root fs"
	// By the wall clock a trial ends after this many times its CPU budget.
	wallFactor = 30
)

// outcome is how a trial boot went. The zero value is success.
type outcome struct {
	TooSlow bool   `json:"too_slow,omitempty"`
	Failure string `json:"failure,omitempty"`
}

func (o outcome) err() error {
	switch {
	case o.TooSlow:
		return errKVM
	case o.Failure != "":
		return fmt.Errorf("%w: %s", errBoot, o.Failure)
	}
	return nil
}

// probe boots the kernel alone. An error means that it has learned nothing.
func probe(ctx context.Context, rt runtime.Runtime, kernel, parent string) (outcome, error) {
	dir := filepath.Join(parent, "probe")
	clean := func() error { return errors.Join(runtime.Reap(filepath.Join(dir, "vm")), os.RemoveAll(dir)) }
	if err := clean(); err != nil { // after a crash
		return outcome{}, err
	}
	defer clean() //nolint:errcheck // The next probe tries again.
	spec, err := scratchSpec(dir)
	if err != nil {
		return outcome{}, err
	}
	defer spec.Net.Close()

	budget := cpuBudget()
	trial, cancel := context.WithTimeout(ctx, wallFactor*budget)
	defer cancel()
	vm, err := rt.Boot(trial, spec, runtime.Kernel{Image: kernel})
	if err == nil {
		err = awaitExit(trial, vm, budget)
		_ = vm.Stop()
	}
	switch {
	case ctx.Err() != nil:
		return outcome{}, ctx.Err()
	case errors.Is(err, context.DeadlineExceeded):
		return outcome{TooSlow: true}, nil
	case strings.Contains(err.Error(), lastWords):
		return outcome{}, nil
	}
	return outcome{Failure: oneLine(err)}, nil
}

func scratchSpec(dir string) (spec runtime.Spec, err error) {
	spec = runtime.Spec{
		Dir: filepath.Join(dir, "vm"), CPUs: 1, MemoryMiB: probeMiB,
		Memory: filepath.Join(dir, "memory"), Disks: []string{filepath.Join(dir, "disk")},
	}
	if err := os.MkdirAll(spec.Dir, 0o700); err != nil {
		return spec, err
	}
	for _, path := range []string{spec.Memory, spec.Disks[0]} {
		if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Chmod(path, 0o666), os.Truncate(path, probeMiB<<20)); err != nil {
			return spec, err
		}
	}
	spec.Net, err = network.New()
	return spec, err
}

// awaitExit returns why the VM ended, or context.DeadlineExceeded once it has
// used up its CPU time, which unlike the wall clock ignores a busy host, or has
// stood still for as long, as QEMU does when KVM gives up.
func awaitExit(ctx context.Context, vm runtime.VM, budget time.Duration) error {
	var used time.Duration
	for progress := time.Now(); used < budget && time.Since(progress) < budget; {
		select {
		case <-vm.Done():
			return vm.Err()
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(50 * time.Millisecond):
		}
		if now := cpuTime(processClock(vm.PID())); now != used {
			used, progress = now, time.Now()
		}
	}
	return context.DeadlineExceeded
}

// oneLine keeps an error's first line and its last.
func oneLine(err error) string {
	lines := strings.Split(err.Error(), "\n")
	if len(lines) == 1 {
		return lines[0]
	}
	return lines[0] + " " + lines[len(lines)-1]
}
