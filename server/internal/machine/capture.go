package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"syscall"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/crash"
	"aenv/runtime"
	"aenv/server/internal/fault"
)

// flushRoom is far less than any capture needs.
const flushRoom = 16 << 20

// Flush has the guest write its file systems out, unless the node's disk is full:
// the writes would wait for room, and hold up all that the guest does with its disk.
func (m *Machine) Flush(ctx context.Context) error {
	if m.diskFull() {
		return fault.New(fault.ErrBusy, "the node's disk has no room for the guest's files")
	}
	return m.whileAlive(ctx, m.guest.Flush)
}

func (m *Machine) diskFull() bool {
	var disk syscall.Statfs_t
	return syscall.Statfs(m.host.dir(m.run), &disk) == nil && disk.Bavail*uint64(disk.Bsize) < flushRoom
}

// Checkpoint captures the machine for others to start from, and lets it run on.
// flushed records that the guest has just written its files out. The caller
// drops the capture.
func (m *Machine) Checkpoint(flushed bool) (capture string, err error) {
	seal := blockd.Seal{Machine: m.model, Shared: true}
	seal.Machine.Flushed = flushed
	return m.capture(seal, m.host.Timeout, nil)
}

// Mark is Checkpoint for a capture that nobody waits to see committed. Its commit
// gives way to guests.
func (m *Machine) Mark(flushed bool) (capture string, err error) {
	seal := blockd.Seal{Machine: m.model}
	seal.Machine.Flushed = flushed
	return m.capture(seal, m.host.Timeout, nil)
}

// CheckpointDisk captures the disks alone, which the caller has had the guest flush.
// The machine runs on, and the caller drops the capture.
func (m *Machine) CheckpointDisk() (capture string, err error) {
	return m.capture(blockd.Seal{Shared: true, DisksOnly: true}, m.host.Timeout, nil)
}

// Suspend captures the machine, calls keep with the sealed capture, and leaves the
// machine to stop. If anything fails, keep included, it runs on and the capture is
// gone. With disksOnly, what the guest has not flushed is lost. It waits so long for
// room in staging.
func (m *Machine) Suspend(disksOnly bool, patience time.Duration, keep func(capture string) error) error {
	seal := blockd.Seal{Machine: m.model, DisksOnly: disksOnly}
	seal.Machine.Flushed = false
	if _, err := m.capture(seal, patience, keep); err != nil {
		return err
	}
	crash.At("pause.recorded")
	m.host.releasing.Go(func() {
		m.Stop()
		crash.At("pause.stopped")
	})
	return nil
}

// Yield keeps the machine frozen while replace runs. It is stopped if that succeeds,
// and otherwise runs on.
func (m *Machine) Yield(replace func() error) error {
	ctx, cancel := context.WithTimeout(m.alive, m.host.Timeout)
	defer cancel()
	err := m.vm.Freeze(ctx)
	if err == nil {
		crash.At("rollback.frozen")
		err = replace()
	}
	if err != nil {
		return errors.Join(err, m.thaw())
	}
	crash.At("rollback.recorded")
	m.Stop()
	return nil
}

// capture takes no context: once begun it finishes or rolls back, whoever waits.
// With keep it leaves the machine frozen.
func (m *Machine) capture(seal blockd.Seal, patience time.Duration, keep func(string) error) (string, error) {
	ctx, cancel := context.WithTimeout(m.alive, m.host.Timeout)
	defer cancel()
	capture := m.run + "." + rand.Text()[:8]
	m.clock.begin()
	m.discard(m.host.Timeout/discardShare, discardBeforeCapture, true)
	target, err := m.begin(ctx, capture, seal, patience)
	m.clock.Lap("reserve")
	if errors.Is(err, blockd.ErrFull) {
		return "", fault.New(fault.ErrBusy, "no room to capture it until earlier captures are committed: %w", err)
	}
	if err == nil {
		crash.At("capture.begun")
		err = m.freezeAndSeal(ctx, capture, target, seal, keep != nil)
	}
	if err == nil {
		m.clock.Lap("seal")
		crash.At("capture.sealed")
	}
	if err == nil && keep != nil {
		err = keep(capture)
		m.clock.Lap("record")
	}
	if err != nil || keep == nil {
		err = errors.Join(err, m.thaw())
		m.clock.Lap("thaw")
	}
	if !seal.DisksOnly {
		m.cumulative = err != nil
	}
	if err != nil {
		m.host.Drop(capture)
		return "", m.explain(err)
	}
	return capture, nil
}

// explain words a failed capture. If the machine has been lost, Err says so on return.
func (m *Machine) explain(err error) error {
	if m.storageLost() {
		m.abort(errBlockServer)
	}
	if errors.Is(err, blockd.ErrFull) || errors.Is(err, syscall.ENOSPC) {
		return fault.New(fault.ErrBusy, "no room to capture it: %w", err)
	}
	return fmt.Errorf("capture: %w", err)
}

func (m *Machine) begin(ctx context.Context, capture string, seal blockd.Seal, patience time.Duration) (blockd.Target, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if seal.DisksOnly {
		return blockd.Target{}, m.host.Blocks.BeginDisks(ctx, m.run, capture)
	}
	return m.host.Blocks.Begin(ctx, m.run, capture)
}

func (m *Machine) freezeAndSeal(ctx context.Context, capture string, target blockd.Target, seal blockd.Seal, last bool) error {
	if err := m.vm.Freeze(ctx); err != nil {
		return err
	}
	m.clock.Lap("freeze")
	crash.At("capture.frozen")
	if seal.DisksOnly {
		return m.host.Blocks.Seal(ctx, m.run, capture, seal)
	}
	changed, err := m.vm.Capture(ctx, runtime.Capture{
		State: target.State, Memory: target.Memory, Cumulative: m.cumulative, Last: last, Stale: runtimeExtents(target.Stale),
	})
	if err != nil {
		return err
	}
	m.clock.Lap("copy")
	crash.At("capture.written")
	seal.Memory, seal.DropFree = make([]blockd.Extent, len(changed)), true
	for i, e := range changed {
		seal.Memory[i] = blockd.Extent(e)
	}
	return m.host.Blocks.Seal(ctx, m.run, capture, seal)
}

// thaw has no deadline, since a VMM that waits for the store cannot answer until
// that is back. A machine that cannot run again is ended rather than left frozen.
func (m *Machine) thaw() error {
	err := m.vm.Thaw(m.alive)
	if err != nil && m.alive.Err() == nil {
		m.abort(fmt.Errorf("the VMM did not go on after a capture: %w", err))
	}
	return err
}
