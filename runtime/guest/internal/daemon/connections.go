package daemon

import (
	"errors"
	"net"
	"slices"
	"sync"
	"time"
)

// patient is a listener that waits out a lack of memory or descriptors.
type patient struct{ net.Listener }

func (l patient) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err == nil || errors.Is(err, net.ErrClosed) {
			return conn, err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// connections are the open connections of one port, the oldest first.
type connections struct {
	mu   sync.Mutex
	open []net.Conn
}

func (c *connections) add(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open = append(c.open, conn)
}

func (c *connections) remove(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.Index(c.open, conn); i >= 0 {
		c.open = slices.Delete(c.open, i, i+1)
	}
}

// resetBefore resets the connections older than conn, or all if it is nil. It
// reports false if conn has itself been reset.
func (c *connections) resetBefore(conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := len(c.open)
	if conn != nil {
		if n = slices.Index(c.open, conn); n < 0 {
			return false
		}
	}
	for _, old := range c.open[:n] {
		reset(old)
	}
	c.open = slices.Delete(c.open, 0, n)
	return true
}

// reset frees a connection's ports at once; an orderly close would wait for a
// peer that may no longer exist.
func reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	conn.Close()
}
