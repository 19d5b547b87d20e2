// Package vmm runs a VMM as a process that outlives its parent.
//
// Everything about the process lies in its directory, which is also its
// working directory:
//
//	vmm.json      who the process is, for Attach and Reap
//	console.fifo  its output and the guest's console
//	console.log   the end of what has come through the FIFO
package vmm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"aenv/runtime/network"
)

// Command describes a VMM to start.
type Command struct {
	Info
	Dir  string
	Net  *network.Namespace
	Path string // absolute
	Args []string
	// Files become the descriptors from 3 up.
	Files []*os.File
	// IgnoresSIGPIPE says that the VMM survives writing to a FIFO without a
	// reader. Any other VMM must survive writing to a full one.
	IgnoresSIGPIPE bool
}

// Info is what a plug-in has to know again after Attach.
type Info struct {
	Runtime     string `json:"runtime"`
	MemoryBytes int64  `json:"memory_bytes"`
	Restored    bool   `json:"restored"`
}

// Process is a VMM that runs or has run. Its methods may run concurrently.
type Process struct {
	Info
	pid     int
	dir     *os.File
	pidfd   *pidfd
	console *console
	stopped atomic.Bool
	done    chan struct{}
	err     error // set before done is closed
}

// Start runs the command in a session of its own.
func Start(c Command) (_ *Process, err error) {
	p := &Process{Info: c.Info, done: make(chan struct{})}
	defer func() {
		if err != nil {
			p.release()
			err = fmt.Errorf("start %s: %w", c.Runtime, err)
		}
	}()
	if p.dir, err = os.Open(c.Dir); err != nil {
		return nil, err
	}
	var output *os.File
	if p.console, output, err = createConsole(c.Dir, c.IgnoresSIGPIPE); err != nil {
		return nil, err
	}
	defer output.Close()

	cmd := exec.Command(c.Path, c.Args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = c.Dir, output, output, c.Files
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")} // The node's secrets are not the VMM's.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := c.Net.Do(cmd.Start); err != nil {
		return nil, err
	}
	p.pid = cmd.Process.Pid
	if p.pidfd, err = openPidfd(p.pid); err == nil {
		err = writeRecord(c.Dir, p.pid, c.Info)
	}
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return nil, err
	}
	go p.supervise(func() string {
		_ = cmd.Wait()
		return " (" + cmd.ProcessState.String() + ")"
	})
	return p, nil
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
	if p.console, err = openConsole(dir); err != nil {
		return nil, err
	}
	go p.supervise(func() string { return "" }) // Only a parent learns the exit status.
	return p, nil
}

// Reap kills the VMM in dir, if there is one, and waits until it is gone.
func Reap(dir string) error {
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
	if !p.stopped.Load() {
		p.err = fmt.Errorf("%s exited%s%s", p.Runtime, how, last)
	}
	p.release()
	close(p.done)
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
