package daemon

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"aenv/runtime/guest/internal/control"
)

// dialLoopback connects to a port of localhost other than the daemon's own,
// which would take the host for a process of the guest.
func (d *Daemon) dialLoopback(port uint16) (conn *net.TCPConn, err error) {
	if slices.Contains(d.ports, int(port)) {
		return nil, errors.New("the port is the daemon's")
	}
	for _, ip := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		if conn, err = net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, port))); err == nil {
			_ = conn.SetKeepAlive(false)
			return conn, nil
		}
	}
	return nil, errors.New("nothing listens on the port")
}

// splice reports success to the host, and then joins the two connections until
// both directions have ended. A reset of one resets the other.
func splice(host, server *net.TCPConn) {
	defer server.Close()
	if control.WriteReply(host, nil) != nil {
		return
	}
	pour := func(to, from *net.TCPConn) error {
		if _, err := io.Copy(to, from); err != nil {
			return err
		}
		return to.CloseWrite()
	}
	var answers sync.WaitGroup
	answers.Go(func() {
		if pour(host, server) != nil {
			reset(host)
		}
	})
	// A server that has stopped reading may still have an answer on its way.
	if err := pour(server, host); err != nil && !connected(host) {
		reset(server)
	}
	answers.Wait()
}

func connected(conn *net.TCPConn) (ok bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, err := syscall.Getpeername(int(fd))
			ok = err == nil
		})
	}
	return ok
}
