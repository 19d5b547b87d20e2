package vmm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"aenv/runtime/network"
)

// oomScore has the kernel choose any VMM before the processes that all depend on.
const oomScore = "500"

// Command describes a VMM to start.
type Command struct {
	Runtime string
	Dir     string
	Net     *network.Namespace
	Path    string // absolute, and no link
	Args    []string
	// Files become the descriptors from 3 up.
	Files []*os.File
	// Gate, if set, names a FIFO in its working directory. See OpenGate.
	Gate string
	Jail *Jail // nil runs it as root, in Dir
	// IgnoresSIGPIPE says that the VMM survives writing to a FIFO without a
	// reader. Any other VMM must survive writing to a full one.
	IgnoresSIGPIPE bool
	// IgnoredCall, unless zero, is a system call that succeeds and does nothing.
	IgnoredCall uint32
	// IgnoredAdvice, unless zero, is a kind of madvise that does likewise.
	IgnoredAdvice uint32
	// SmallPages keeps the host from backing its memory with transparent huge pages.
	SmallPages bool
	// HeldRequest, unless zero, is an ioctl that waits for Process.Holding.
	HeldRequest uint32
}

// Start runs the command in a session of its own.
func Start(c Command) (_ *Process, err error) {
	p := &Process{Info: Info{Runtime: c.Runtime}, done: make(chan struct{})}
	defer func() {
		if err != nil {
			p.release()
			err = errors.Join(fmt.Errorf("start %s: %w", c.Runtime, err), removeGroup(c.Dir))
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
	input, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer input.Close()
	if c.Jail != nil {
		if p.User, err = c.Net.User(); err != nil {
			return nil, err
		}
		if p.group, err = createGroup(c.Dir); err != nil {
			return nil, err
		}
	}

	cmd := exec.Command(c.Path, c.Args...)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = c.Dir, input, output, output, c.Files
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")} // The node's secrets are not the VMM's.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := onOwnThread(func() error { return p.launch(c, cmd) }); err != nil {
		return nil, err
	}
	p.pid = cmd.Process.Pid
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", p.pid), []byte(oomScore), 0) // it may have exited
	if p.pidfd, err = openPidfd(p.pid); err == nil {
		p.started, err = startTime(p.pid)
	}
	if err == nil {
		err = p.writeRecord()
	}
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return nil, err
	}
	go p.supervise(func() string {
		p.succeeded.Store(cmd.Wait() == nil)
		return " (" + cmd.ProcessState.String() + ")"
	})
	return p, nil
}

// launch gives the calling thread all that the VMM is to inherit, and starts it.
func (p *Process) launch(c Command, cmd *exec.Cmd) (err error) {
	if err := c.Net.Enter(); err != nil {
		return err
	}
	if p.group != nil {
		done, err := p.group.Adopt(cmd.SysProcAttr)
		if err != nil {
			return err
		}
		defer done()
	}
	if c.Jail != nil {
		p.root, err = c.Jail.enter(c.Dir, p.User, cmd)
	} else {
		p.root, err = os.Open(c.Dir)
	}
	if err == nil && c.Gate != "" {
		err = p.inRoot(func(root int) error {
			return errors.Join(unix.Mkfifoat(root, c.Gate, 0o600), unix.Fchownat(root, c.Gate, p.User, p.User, 0))
		})
	}
	if err == nil {
		err = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	}
	if err == nil { // This can only be inherited, so it holds for the calling process too.
		err = unix.Prctl(unix.PR_SET_THP_DISABLE, map[bool]uintptr{true: 1}[c.SmallPages], 0, 0, 0)
	}
	if err == nil && c.IgnoredAdvice != 0 {
		err = ignoreAdvice(c.IgnoredAdvice)
	}
	if err == nil && c.IgnoredCall != 0 {
		err = ignoreCall(c.IgnoredCall)
	}
	if err == nil && c.HeldRequest != 0 {
		p.held, err = holdRequest(c.HeldRequest)
	}
	if err != nil {
		return err
	}
	return cmd.Start()
}
