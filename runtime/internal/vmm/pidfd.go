package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// pidfd refers to one process, even after its ID has gone to another.
type pidfd struct {
	file *os.File
	raw  syscall.RawConn
}

func openPidfd(pid int) (*pidfd, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil, fmt.Errorf("process %d: %w", pid, fs.ErrNotExist)
	}
	if err != nil {
		return nil, fmt.Errorf("pidfd_open (needs Linux 5.3): %w", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		unix.Close(fd)
		return nil, err
	}
	p := &pidfd{file: os.NewFile(uintptr(fd), "pidfd")}
	if p.raw, err = p.file.SyscallConn(); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// wait returns when all of the process's threads have exited. It occupies no thread.
func (p *pidfd) wait() {
	_ = p.raw.Read(hasExited)
}

func (p *pidfd) exited() bool {
	exited := true
	_ = p.raw.Control(func(fd uintptr) { exited = hasExited(fd) })
	return exited
}

func hasExited(fd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// kill does nothing once the process is gone or the descriptor is closed.
func (p *pidfd) kill() (err error) {
	_ = p.raw.Control(func(fd uintptr) { err = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	return err
}

func (p *pidfd) close() { p.file.Close() }
