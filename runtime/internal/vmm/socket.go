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

// MaxReply bounds what is read of one message from a VMM, which its guest may have taken over.
const MaxReply = 1 << 20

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

// DialInherited connects to a socket that Listen made.
func (p *Process) DialInherited(ctx context.Context, name string) (conn *net.UnixConn, err error) {
	err = withDescriptor(p.dir, func(dir int) error {
		conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: shortPath(uintptr(dir), name)})
		return err
	})
	if err != nil {
		return nil, p.Explain(ctx, fmt.Errorf("%w: %w", ErrDisconnected, err))
	}
	return conn, nil
}

// Dial connects to a socket in the process's working directory, waiting for the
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

func (p *Process) dialOnce(name string) (*net.UnixConn, error) {
	socket, err := p.open(name, unix.O_PATH, unix.S_IFSOCK)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	return net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: fmt.Sprint("/proc/self/fd/", socket.Fd())})
}

// OpenGate waits until the process reads from its Command.Gate, and returns the
// other end. The process goes on once that is closed.
func (p *Process) OpenGate(ctx context.Context, name string) (*os.File, error) {
	fifo, err := p.open(name, unix.O_PATH, unix.S_IFIFO)
	if err != nil {
		return nil, p.Explain(ctx, fmt.Errorf("%w: %w", ErrDisconnected, err))
	}
	defer fifo.Close()
	path := fmt.Sprint("/proc/self/fd/", fifo.Fd())
	var gate *os.File
	opened := make(chan error, 1)
	go func() {
		var err error
		gate, err = os.OpenFile(path, os.O_WRONLY, 0)
		opened <- err
	}()
	select {
	case err := <-opened:
		return gate, err
	case <-p.done:
		err = p.exitError()
	case <-ctx.Done():
		err = fmt.Errorf("wait for %s to come up: %w", p.Runtime, ctx.Err())
	}
	// Any reader ends that wait.
	if reader, readErr := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0); readErr == nil {
		defer reader.Close()
		if <-opened == nil {
			gate.Close()
		}
	}
	return nil, err
}
