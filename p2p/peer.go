package p2p

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"aenv/p2p/internal/iroh"
)

const (
	// A peer that fails is avoided for minAvoid, and twice as long each further time.
	minAvoid, maxAvoid = 30 * time.Second, 30 * time.Minute
	// One that has lied is avoided for as long as it has its key.
	forever = 100 * 365 * 24 * time.Hour
	// maxRequests is how many requests a node has open to one peer.
	maxRequests = 32
)

var errLied = errors.New("it sent wrong bytes")

type peer struct {
	key     iroh.Key
	address string
	turns   chan struct{}
	until   atomic.Pointer[time.Time] // when it is no longer avoided

	dialing sync.Mutex
	mu      sync.Mutex
	conn    *iroh.Conn
	avoid   time.Duration // the last time
}

func newPeer(key iroh.Key, address string) *peer {
	p := &peer{key: key, address: address, turns: make(chan struct{}, maxRequests)}
	p.until.Store(new(time.Time))
	return p
}

func (p *peer) avoided(now time.Time) bool { return now.Before(*p.until.Load()) }

// judge takes the outcome of a request.
func (p *peer) judge(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch lied := errors.Is(err, errLied); {
	case p.avoid == forever || p.avoided(time.Now()) && !lied:
		return
	case err == nil:
		p.avoid = 0
		return
	case lied:
		p.avoid = forever
	default:
		p.avoid = min(max(2*p.avoid, minAvoid), maxAvoid)
	}
	p.until.Store(new(time.Now().Add(p.avoid)))
	slog.Warn("avoiding a peer", "address", p.address, "error", err)
}

// connect reports whether the connection is new.
func (p *peer) connect(ctx context.Context, e *iroh.Endpoint, deadline time.Time) (conn *iroh.Conn, fresh bool, err error) {
	p.dialing.Lock()
	defer p.dialing.Unlock()
	p.mu.Lock()
	conn = p.conn
	p.mu.Unlock()
	if conn != nil {
		return conn, false, nil
	}
	address, err := resolve(ctx, p.address)
	if err != nil {
		return nil, true, err
	}
	if conn, err = e.Dial(p.key, address, deadline); err != nil {
		return nil, true, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conn = conn
	return conn, true, nil
}

// hangUp closes the connection if it is the given one, or that is nil.
func (p *peer) hangUp(conn *iroh.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != nil && (conn == nil || conn == p.conn) {
		p.conn.Close()
		p.conn = nil
	}
}

func resolve(ctx context.Context, address string) (netip.AddrPort, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("find the peer: %w", err)
	}
	return netip.ParseAddrPort(net.JoinHostPort(ips[0].Unmap().String(), port))
}
