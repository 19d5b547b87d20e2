package process

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
)

// children is this process's only caller of wait. It collects commands and
// orphans alike, so neither can take the other's status. A program that uses
// it cannot use os/exec too.
var children = sync.OnceValue(func() *reaper {
	r := &reaper{}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for range exits {
			r.reap()
		}
	}()
	return r
})

type reaper struct {
	// mu is held exclusively while reaping. Its readers know that no child
	// vanishes, and no PID is reused, under them.
	mu   sync.RWMutex
	live sync.Map // PID to *child
}

// child leads a process group.
type child struct {
	pid    int
	group  *group                  // may be nil
	killed atomic.Bool             // by signal
	exited chan syscall.WaitStatus // receives once
	reaped bool                    // guarded by reaper.mu
}

func (r *reaper) spawn(path string, argv []string, attr *syscall.ProcAttr, g *group) (*child, error) {
	if attr.Sys.UseCgroupFD = g != nil; g != nil {
		attr.Sys.CgroupFD = g.fd
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return nil, err
	}
	c := &child{pid: pid, group: g, exited: make(chan syscall.WaitStatus, 1)}
	r.live.Store(pid, c)
	return c, nil
}

// signal signals c's process group, or returns ESRCH once c is gone. SIGKILL also
// reaches the descendants that have left it.
func (r *reaper) signal(c *child, sig syscall.Signal) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if c.reaped {
		return syscall.ESRCH
	}
	if sig == syscall.SIGKILL && !c.killed.Swap(true) && c.group != nil {
		defer c.group.kill()
	}
	return syscall.Kill(-c.pid, sig)
}

func (r *reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if errors.Is(err, syscall.EINTR) {
			continue
		}
		if pid <= 0 {
			return
		}
		if found, ok := r.live.LoadAndDelete(pid); ok {
			c := found.(*child)
			c.reaped = true
			c.exited <- status
		}
	}
}
