package proxy

import (
	"cmp"
	"crypto/subtle"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

// prefix is dropped from the path of a request that is routed by its headers.
const prefix = "/proxy"

// target is where a request goes.
type target struct {
	id   string
	port int
	url  *url.URL
	// signed says that only its signature has routed it, so that it has the node's own origin.
	signed bool
}

// route returns the target of a request, or nil if it is not for a sandbox.
func (p *Proxy) route(r *http.Request) (*target, *api.Error) {
	label, domain, _ := strings.Cut(hostname(r.Host), ".")
	if port, id, ok := strings.Cut(label, "-"); ok && domain == hostname(p.Domain) && digits(port) {
		return newTarget(id, port, r.URL)
	}
	u, prefixed := cutPrefix(r.URL)
	if id := cmp.Or(r.Header.Get(api.HeaderSandboxID), r.Header.Get(api.HeaderAgentENVID)); id != "" {
		return newTarget(id, cmp.Or(r.Header.Get(api.HeaderSandboxPort), r.Header.Get(api.HeaderAgentENVPort), strconv.Itoa(guest.Port)), u)
	}
	switch {
	case u.Path == "/files" && u.Query().Has("signature"):
		return p.signer(r, u)
	case prefixed || u.Path == "/files":
		return nil, errNoTarget
	}
	return nil, nil
}

var errNoTarget = &api.Error{
	Code:    http.StatusBadRequest,
	Message: "name a sandbox in the " + api.HeaderSandboxID + " header, or in the host name as PORT-ID.DOMAIN",
}

func hostname(host string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: host}).Hostname()), ".")
}

func digits(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

func cutPrefix(u *url.URL) (*url.URL, bool) {
	if !strings.HasPrefix(u.EscapedPath()+"/", prefix+"/") {
		return u, false
	}
	cut := *u
	cut.Path, cut.RawPath = cmp.Or(strings.TrimPrefix(u.Path, prefix), "/"), strings.TrimPrefix(u.RawPath, prefix)
	return &cut, true
}

func newTarget(id, portText string, u *url.URL) (*target, *api.Error) {
	port, err := strconv.ParseUint(portText, 10, 16)
	switch {
	case err != nil || port == 0:
		return nil, &api.Error{Code: http.StatusBadRequest, Message: fmt.Sprintf("the target must be a port from 1 to 65535, not %.20q", portText)}
	case port == guest.ControlPort:
		return nil, &api.Error{Code: http.StatusForbidden, Message: fmt.Sprintf("port %d belongs to the node", port)}
	}
	return &target{id: id, port: int(port), url: u}, nil
}

// signer finds the sandbox of a signed file URL, which the SDKs build without its ID.
func (p *Proxy) signer(r *http.Request, u *url.URL) (*target, *api.Error) {
	query := u.Query()
	id, ok := p.Sandboxes.Search(func(s *sandbox.Record) bool { return signedBy(s.AccessToken, r.Method, query) })
	if !ok {
		return nil, &api.Error{Code: http.StatusUnauthorized, Message: "invalid signature: it is not that of any sandbox"}
	}
	return &target{id: id, port: guest.Port, url: u, signed: true}, nil
}

func equal(a, b string) bool { return subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }
