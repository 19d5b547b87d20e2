package machine

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"aenv/server/internal/fault"
)

// ErrFenced means that tethered machines must not run.
var ErrFenced = fault.New(fault.ErrBusy, "the node has lost its lease, and another may have taken the sandbox over")

// tethers are the machines that must stand still whenever another node could take them over.
type tethers struct {
	mu     sync.Mutex
	fenced bool
	fences int
	pipes  map[*Machine][2]int
}

// Tether has the machine's VMM stopped by Fence, and by the kernel when this process
// ends in any way. After a Fence it stops the VMM at once, and gives ErrFenced. It may be repeated.
func (m *Machine) Tether() error {
	t := &m.host.tethers
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, ok := t.pipes[m]; !ok {
		if err := t.add(m); err != nil {
			return err
		}
	}
	if t.fenced {
		t.set(true)
		return ErrFenced
	}
	return nil
}

// holds reports whether a machine stands still.
func (t *tethers) holds(m *Machine) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, tethered := t.pipes[m]
	return tethered && t.fenced
}

// add needs mu.
func (t *tethers) add(m *Machine) error {
	// Closing either end of a pipe signals the owner of the other.
	var pipe [2]int
	err := unix.Pipe2(pipe[:], unix.O_CLOEXEC)
	if err != nil {
		return fmt.Errorf("tether: %w", err)
	}
	for _, fd := range pipe {
		for _, setting := range [][2]int{{unix.F_SETOWN, m.vm.PID()}, {unix.F_SETSIG, int(unix.SIGSTOP)}, {unix.F_SETFL, unix.O_ASYNC}} {
			_, failed := unix.FcntlInt(uintptr(fd), setting[0], setting[1])
			err = errors.Join(err, failed)
		}
	}
	if err != nil {
		disarm(pipe)
		return fmt.Errorf("tether: %w", err)
	}
	if t.pipes == nil {
		t.pipes = map[*Machine][2]int{}
	}
	t.pipes[m] = pipe
	return nil
}

func disarm(pipe [2]int) {
	for _, fd := range pipe {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, 0) // cannot fail on an open pipe
	}
	unix.Close(pipe[0])
	unix.Close(pipe[1])
}

// Untether undoes Tether, and lets the VMM go on.
func (m *Machine) Untether() {
	t := &m.host.tethers
	t.mu.Lock()
	defer t.mu.Unlock()
	if pipe, ok := t.pipes[m]; ok {
		disarm(pipe)
		if delete(t.pipes, m); t.fenced && m.alive.Err() == nil {
			_ = unix.Kill(m.vm.PID(), unix.SIGCONT) // it may just have exited
		}
	}
}

// Fence stops every tethered VMM until an Unfence.
func (h *Host) Fence() {
	h.tethers.mu.Lock()
	defer h.tethers.mu.Unlock()
	h.tethers.fences++
	h.tethers.set(true)
}

// Unfence lets them go on once check has succeeded, unless there has been a Fence meanwhile.
func (h *Host) Unfence(check func() error) error {
	t := &h.tethers
	t.mu.Lock()
	fences := t.fences
	t.mu.Unlock()
	if err := check(); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fences != fences {
		return ErrFenced
	}
	t.set(false)
	return nil
}

// set needs mu.
func (t *tethers) set(fence bool) {
	signal := unix.SIGCONT
	if t.fenced = fence; fence {
		signal = unix.SIGSTOP
	}
	for m := range t.pipes {
		if m.alive.Err() == nil {
			_ = unix.Kill(m.vm.PID(), signal) // it may just have exited
		}
	}
}
