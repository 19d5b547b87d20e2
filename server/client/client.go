// Package client calls a node's API from Go.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"aenv/runtime/guest"
	"aenv/server/api"
)

// Client talks to one node. Its methods may run concurrently. An answer that
// is not a success is returned as an *api.Error.
type Client struct {
	url, key string
	http     http.Client
}

// New returns a client of the node at apiURL.
func New(apiURL, apiKey string) *Client {
	return &Client{url: apiURL, key: apiKey, http: http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 32}}}
}

// Close releases idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// call sends in, unless it is nil, and decodes a successful answer's body, if any.
func call[T any](ctx context.Context, c *Client, method, path string, in any) (out T, err error) {
	var body []byte
	if in != nil {
		if body, err = json.Marshal(in); err != nil {
			return out, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	req.Header.Set(api.HeaderAPIKey, c.key)
	req.Header.Set("Content-Type", "application/json")
	resp, err := c.http.Do(req)
	if err != nil {
		return out, err
	}
	defer resp.Body.Close()
	if body, err = io.ReadAll(resp.Body); err != nil {
		return out, err
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		failure := &api.Error{Code: resp.StatusCode, Message: resp.Status}
		_ = json.Unmarshal(body, failure) // the status has to do
		return out, fmt.Errorf("%s %s: %w", method, path, failure)
	}
	if len(body) > 0 {
		err = json.Unmarshal(body, &out)
	}
	return out, err
}

func (c *Client) do(ctx context.Context, method, path string, in any) error {
	_, err := call[struct{}](ctx, c, method, path, in)
	return err
}

func sandboxPath(id string) string { return "/sandboxes/" + url.PathEscape(id) }

// Create starts a sandbox.
func (c *Client) Create(ctx context.Context, in api.NewSandbox) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c, http.MethodPost, "/v2/sandboxes", in)
}

// Get describes a sandbox.
func (c *Client) Get(ctx context.Context, id string) (api.SandboxInfo, error) {
	return call[api.SandboxInfo](ctx, c, http.MethodGet, sandboxPath(id), nil)
}

// Connect resumes a sandbox if it is paused.
func (c *Client) Connect(ctx context.Context, id string, in api.Connect) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c, http.MethodPost, "/v2"+sandboxPath(id)+"/connect", in)
}

// Pause pauses a running sandbox.
func (c *Client) Pause(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/pause", nil)
}

// SetTimeout makes a running sandbox expire in so many seconds.
func (c *Client) SetTimeout(ctx context.Context, id string, seconds int64) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/timeout", api.Timeout{Timeout: &seconds})
}

// Fork starts children from a sandbox's present state.
func (c *Client) Fork(ctx context.Context, id string, in api.Fork) ([]api.ForkResult, error) {
	return call[[]api.ForkResult](ctx, c, http.MethodPost, sandboxPath(id)+"/fork", in)
}

// Snapshot stores a sandbox as a template.
func (c *Client) Snapshot(ctx context.Context, id string, in api.NewSnapshot) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c, http.MethodPost, sandboxPath(id)+"/snapshots", in)
}

// Delete ends a sandbox.
func (c *Client) Delete(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, sandboxPath(id), nil)
}

// Run runs a shell script in a sandbox, through the node's proxy, as the SDKs do.
func (c *Client) Run(ctx context.Context, sandbox api.Sandbox, script string) (guest.Result, error) {
	node, err := url.Parse(c.url)
	if err != nil {
		return guest.Result{}, err
	}
	return guest.Run(ctx, viaProxy{c.http.Transport, node, sandbox.SandboxID}, guest.Command{Script: script, Token: sandbox.EnvdAccessToken})
}

// viaProxy sends a guest's requests to the node.
type viaProxy struct {
	next http.RoundTripper
	node *url.URL
	id   string
}

func (p viaProxy) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.URL.Scheme, req.URL.Host, req.Host = p.node.Scheme, p.node.Host, ""
	req.Header.Set(api.HeaderSandboxID, p.id)
	return p.next.RoundTrip(req)
}
