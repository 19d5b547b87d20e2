package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"aenv/runtime/guest"
	"aenv/server/api"
)

// Run runs a shell script in a sandbox, through the node's proxy, as the SDKs do.
func (c *Client) Run(ctx context.Context, sandbox api.Sandbox, script string) (guest.Result, error) {
	return guest.Run(ctx, c.Transport(sandbox), guest.Command{Script: script, Token: sandbox.EnvdAccessToken})
}

// Transport sends requests to a sandbox through the node's proxy, whatever their
// host: to the port in their api.HeaderSandboxPort, or else to its daemon.
func (c *Client) Transport(sandbox api.Sandbox) http.RoundTripper { return viaProxy{c, sandbox} }

// Conn is a TCP connection to a sandbox. CloseWrite ends one direction.
type Conn interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Dial connects to a port of a sandbox, through the node's proxy. It keeps the sandbox awake, and a pause ends it.
func (c *Client) Dial(ctx context.Context, sandbox api.Sandbox, port int) (Conn, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://guest/", nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", "websocket") // the one that every proxy on the way passes on
	req.Header.Set(api.HeaderTunnel, "tcp")
	req.Header.Set("X-Access-Token", sandbox.EnvdAccessToken)
	req.Header.Set(api.HeaderSandboxPort, strconv.Itoa(port))
	resp, err := c.Transport(sandbox).RoundTrip(req)
	if err != nil {
		return nil, err
	} else if conn, ok := resp.Body.(Conn); ok {
		return conn, nil
	}
	defer resp.Body.Close()
	return nil, cmp.Or(refusal(fmt.Sprint("connect to port ", port), resp), errors.New("the node has opened no tunnel"))
}

type viaProxy struct {
	client  *Client
	sandbox api.Sandbox
}

func (p viaProxy) RoundTrip(req *http.Request) (*http.Response, error) {
	proxy, err := url.Parse(p.client.sandboxURL)
	if err != nil {
		return nil, err
	}
	req = req.Clone(req.Context())
	req.URL.Scheme, req.URL.Host, req.Host = proxy.Scheme, proxy.Host, ""
	req.Header.Set(api.HeaderSandboxID, p.sandbox.SandboxID)
	if token := p.sandbox.TrafficAccessToken; token != "" {
		req.Header.Set(api.HeaderTrafficToken, token)
	}
	return p.client.http.Transport.RoundTrip(req)
}
