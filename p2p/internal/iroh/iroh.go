// Package iroh carries streams between endpoints that know each other's key. It needs
// the build tag "iroh" and the library that the crate in this directory builds.
// Each waiting call holds a thread.
package iroh

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"
)

// Key is an endpoint's public key, which is new at each Bind.
type Key [32]byte

func (k Key) String() string { return hex.EncodeToString(k[:]) }

// ParseKey reads what String gives.
func ParseKey(text string) (k Key, err error) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != len(k) {
		return k, fmt.Errorf("%.80q is not a key", text)
	}
	return Key(raw), nil
}

// Endpoint is a UDP socket. Like a Conn, it may be used and closed concurrently.
type Endpoint struct {
	Key  Key
	Port uint16
	handle
}

// Conn leads to the holder of Key.
type Conn struct {
	Key Key
	handle
}

// Stream fails all reads and writes from Deadline on.
type Stream struct {
	Deadline time.Time
	handle
}

// Bind contacts nothing, but for the relay at the given URL if that is not empty.
func Bind(address netip.AddrPort, relay string) (e *Endpoint, err error) {
	e = new(Endpoint)
	e.handle, err = bind(address.String(), relay, &e.Key, &e.Port)
	return e, err
}

// Dial connects to a peer.
func (e *Endpoint) Dial(key Key, address netip.AddrPort, deadline time.Time) (*Conn, error) {
	h, err := e.dial(&key, address.String(), millis(deadline))
	return &Conn{key, h}, err
}

// Accept fails only once the endpoint is closed.
func (e *Endpoint) Accept() (c *Conn, err error) {
	c = new(Conn)
	c.handle, err = e.accept(&c.Key)
	return c, err
}

// Open returns a stream that the peer sees once it has been written to.
func (c *Conn) Open(deadline time.Time) (*Stream, error) {
	h, err := c.openStream(millis(deadline))
	return &Stream{deadline, h}, err
}

// Accept returns a stream of the peer's. Its Deadline has to be set.
func (c *Conn) Accept(deadline time.Time) (*Stream, error) {
	h, err := c.acceptStream(millis(deadline))
	return &Stream{handle: h}, err
}

func (s *Stream) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := s.read(p, millis(s.Deadline))
	if n == 0 && err == nil {
		return 0, io.EOF
	} else if err == nil && time.Now().After(s.Deadline) { // a trickle never waits long enough to fail
		return n, errLate
	}
	return n, err
}

func (s *Stream) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return s.write(p, millis(s.Deadline))
}

var errLate = errors.New("iroh: deadline has elapsed")

type handle int64

func millis(deadline time.Time) uint64 { return uint64(max(1, time.Until(deadline).Milliseconds())) }
