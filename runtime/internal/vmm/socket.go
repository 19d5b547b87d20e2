package vmm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// shortPath names a file in dir within the 108 bytes that a socket's path may have.
func shortPath(dir uintptr, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", dir, name)
}

// Listen makes a socket in dir for a VMM to inherit, so that it can be dialled
// before the VMM is ready. The caller closes it after Start.
func Listen(dir, name string) (*os.File, error) {
	d, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer d.Close()
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err = unix.Bind(fd, &unix.SockaddrUnix{Name: shortPath(d.Fd(), name)}); err == nil {
		err = unix.Listen(fd, 8)
	}
	if err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("listen on %s in %s: %w", name, dir, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Dial connects to a socket in the process's directory, waiting for the
// process to listen on it.
func (p *Process) Dial(ctx context.Context, name string) (*net.UnixConn, error) {
	for {
		conn, err := p.dialOnce(name)
		if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, os.ErrClosed) {
			return conn, err
		}
		select {
		case <-p.console.spoke: // A VMM logs that it listens.
		case <-time.After(5 * time.Millisecond):
		case <-p.done:
			return nil, p.exitError()
		case <-ctx.Done():
			return nil, fmt.Errorf("wait for %s to listen: %w", p.Runtime, ctx.Err())
		}
	}
}

func (p *Process) dialOnce(name string) (conn *net.UnixConn, err error) {
	raw, err := p.dir.SyscallConn()
	if err != nil {
		return nil, err
	}
	if raw.Control(func(dir uintptr) {
		conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: shortPath(dir, name)})
	}) != nil {
		return nil, os.ErrClosed
	}
	return conn, err
}
