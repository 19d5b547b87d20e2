// Package vmm runs a VMM as a process that outlives its parent.
//
// Everything about the process lies in its directory, which may be renamed:
//
//	vmm.json      who the process is, for Attach and Reap
//	cgroup.json   where its cgroup is
//	console.fifo  its output and the guest's console
//	console.log   the end of what has come through the FIFO
//
// Its working directory is the root of its jail, or without one that directory.
package vmm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"aenv/runtime/internal/cgroup"
)

// ErrOutOfMemory marks the exit of a VMM that the kernel killed for lack of memory.
var ErrOutOfMemory = errors.New("the host killed it for lack of memory")

// Info is what has to be known again after Attach.
type Info struct {
	Runtime     string `json:"runtime"`
	User        int    `json:"user,omitempty"` // zero unless it is jailed
	MemoryBytes int64  `json:"memory_bytes"`
	MemoryLimit int64  `json:"memory_limit"`
	Restored    bool   `json:"restored"`
}

// Process is a VMM that runs or has run. After Assign its methods may run concurrently.
type Process struct {
	Info
	pid       int
	started   string
	dir, root *os.File
	mounts    atomic.Pointer[os.File] // the jail's namespace
	group     *cgroup.Group           // may be nil
	held      *os.File                // tells of Command.HeldRequest
	pidfd     *pidfd
	console   *console
	stopped   atomic.Bool
	succeeded atomic.Bool
	done      chan struct{}
	err       error // set before done is closed
}

// Attach takes over the live VMM of the given runtime in dir. It returns an
// fs.ErrNotExist if there is none.
func Attach(dir, runtime string) (_ *Process, err error) {
	p := &Process{done: make(chan struct{})}
	defer func() {
		if err != nil {
			p.release()
			err = fmt.Errorf("attach to the VM in %s: %w", dir, err)
		}
	}()
	r, err := readRecord(dir)
	if err != nil {
		return nil, err
	}
	p.pid, p.Info = r.PID, r.Info
	if p.pidfd, err = r.open(); err != nil {
		return nil, err
	}
	if r.Runtime != runtime {
		return nil, fmt.Errorf("it runs on %s, not on %s", r.Runtime, runtime)
	}
	if p.dir, err = os.Open(dir); err != nil {
		return nil, err
	}
	if p.root, err = os.Open(fmt.Sprintf("/proc/%d/cwd", p.pid)); err != nil {
		return nil, err
	}
	if p.group, err = readGroup(dir); err != nil {
		return nil, err
	}
	if p.console, err = openConsole(dir); err != nil {
		return nil, err
	}
	if err := p.Seat(); err != nil {
		return nil, fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	}
	go p.supervise(func() string { return "" }) // Only a parent learns the exit status.
	return p, nil
}

// Reap kills the VMM in dir, if there is one, and waits until it and its cgroup are gone.
func Reap(dir string) error {
	if err := kill(dir); err != nil {
		return err
	}
	return removeGroup(dir)
}

// Continue sends SIGCONT to the VMM in dir, if there is one.
func Continue(dir string) {
	if r, err := readRecord(dir); err == nil {
		if fd, err := r.open(); err == nil { // which checks that it is still that process
			defer fd.close()
			_ = syscall.Kill(r.PID, syscall.SIGCONT) // it may just have exited
		}
	}
}

func kill(dir string) error {
	r, err := readRecord(dir)
	if errors.Is(err, fs.ErrNotExist) {
		r, err = findUnrecorded(dir)
	}
	var fd *pidfd
	if err == nil {
		fd, err = r.open()
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		defer fd.close()
		if err = fd.kill(); err == nil {
			fd.wait()
			return nil
		}
	}
	return fmt.Errorf("end the VM in %s: %w", dir, err)
}

func (p *Process) supervise(status func() string) {
	go p.console.drain()
	p.pidfd.wait()
	how := status()
	last := p.console.finish()
	switch {
	case p.stopped.Load():
	case p.group != nil && p.group.OutOfMemory():
		p.err = fmt.Errorf("%s exited: %w%w", p.Runtime, ErrOutOfMemory, last)
	default:
		p.err = fmt.Errorf("%s exited%s%w", p.Runtime, how, last)
	}
	p.release()
	close(p.done)
	if p.group != nil {
		_ = p.group.Remove() // or else Reap does
	}
}

func (p *Process) release() {
	if p.console != nil {
		p.console.close()
	}
	if p.pidfd != nil {
		p.pidfd.close()
	}
	if p.dir != nil {
		p.dir.Close()
	}
	if p.root != nil {
		p.root.Close()
	}
	if p.held != nil {
		p.held.Close()
	}
}

// PID is the process ID.
func (p *Process) PID() int { return p.pid }

// Done is closed when the process has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// Err says why the process exited. It is nil while it runs and if Stop ended it.
func (p *Process) Err() error {
	select {
	case <-p.done:
		return p.err
	default:
		return nil
	}
}

// Succeeded reports whether it has exited with status 0, which after Attach is never known.
func (p *Process) Succeeded() bool { return p.succeeded.Load() }

// Stop kills the process and returns once it is gone.
func (p *Process) Stop() error {
	p.stopped.Store(true)
	if err := p.pidfd.kill(); err != nil {
		return fmt.Errorf("stop %s: %w", p.Runtime, err)
	}
	<-p.done
	return nil
}

// ErrDisconnected marks the loss of a VMM's control connection.
var ErrDisconnected = errors.New("lost the control connection")

// exitPatience bounds only the wait for a better error message.
const exitPatience = 10 * time.Second

// Explain replaces an ErrDisconnected with the reason for the process's exit.
func (p *Process) Explain(ctx context.Context, err error) error {
	if !errors.Is(err, ErrDisconnected) {
		return err
	}
	select {
	case <-p.done:
		return p.exitError()
	case <-ctx.Done():
	case <-time.After(exitPatience):
	}
	return err
}

func (p *Process) exitError() error {
	if p.err == nil {
		return fmt.Errorf("%s was stopped", p.Runtime)
	}
	return p.err
}
