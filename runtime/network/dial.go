package network

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"aenv/runtime/network/addr"
)

// Dial connects to a TCP port of the guest.
func (n *Namespace) Dial(ctx context.Context, port int) (net.Conn, error) {
	// Keep-alive probes would wake idle guests and give up on frozen ones.
	dialer := net.Dialer{Control: n.replaceSocket, KeepAlive: -1}
	return dialer.DialContext(ctx, "tcp4", net.JoinHostPort(addr.GuestIP, strconv.Itoa(port)))
}

// replaceSocket swaps the dialer's unconnected socket for one from the
// namespace, so that no thread has to wait inside for the guest's answer.
func (n *Namespace) replaceSocket(_, _ string, conn syscall.RawConn) error {
	inside, err := n.socket(unix.SOCK_STREAM)
	if err != nil {
		return err
	}
	defer unix.Close(inside)
	controlErr := conn.Control(func(fd uintptr) { err = unix.Dup3(inside, int(fd), unix.O_CLOEXEC) })
	return errors.Join(controlErr, err)
}

func (n *Namespace) socket(kind int) (fd int, err error) {
	err = n.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return os.NewSyscallError("socket", err)
	})
	return fd, err
}
