// Package guest is the host's side of the daemon that runs in every guest.
// Nothing that a guest sends is trusted.
package guest

import (
	"context"
	"fmt"
	"net"
	"net/http"
)

const (
	// Port serves the E2B daemon API.
	Port = 49983
	// ControlPort serves the calls of a Client. A proxy must never forward it.
	ControlPort = 49982
	// Version is the envd version whose features the daemon has.
	Version = "0.6.4"
)

// Client talks to one guest. Its methods may run concurrently, and are bounded
// only by their contexts.
type Client struct {
	dial      func(ctx context.Context, port int) (net.Conn, error)
	transport *http.Transport
}

// NewClient returns a client that reaches the guest's TCP ports through dial,
// which must return when its context ends.
func NewClient(dial func(ctx context.Context, port int) (net.Conn, error)) *Client {
	return &Client{dial: dial, transport: &http.Transport{
		DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, Port) },
		DisableCompression:     true,
		MaxResponseHeaderBytes: 64 << 10,
	}}
}

// Close releases the client's idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Health asks once whether the daemon answers. It works before the first Init.
func (c *Client) Health(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://guest/health", nil)
	if err != nil {
		return err
	}
	resp, err := c.transport.RoundTrip(req)
	if err != nil {
		return fmt.Errorf("guest health: %w", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusNoContent {
		return fmt.Errorf("guest health: status %d", resp.StatusCode)
	}
	return nil
}
