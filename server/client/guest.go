package client

import (
	"context"
	"net/http"
	"net/url"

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
