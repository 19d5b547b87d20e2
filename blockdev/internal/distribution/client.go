// Package distribution is a client of container registries. It adds mirrors,
// range reads and resumed downloads to go-containerregistry's authentication.
package distribution

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"aenv/blockdev/registry"
)

// Scheme starts a reference to an image in a registry.
const Scheme = "docker://"

// Repository is one repository of a registry, with its mirrors. It is safe for
// concurrent use, and makes no request until it is read or written.
type Repository struct {
	endpoints []*endpoint // the origin is last
}

// Open returns the repository HOST/PATH.
func Open(repository string, options registry.Options) (*Repository, error) {
	if err := options.Check(); err != nil {
		return nil, err
	}
	origin, err := name.NewRepository(repository)
	if err != nil {
		return nil, err
	}
	sources, err := options.Sources(origin.Name())
	if err != nil {
		return nil, err
	}
	r := new(Repository)
	for _, source := range sources {
		var insecure []name.Option
		if host, _, _ := strings.Cut(source, "/"); options.AllowsHTTP(host) {
			insecure = append(insecure, name.Insecure)
		}
		at, err := name.NewRepository(source, insecure...)
		if err != nil {
			return nil, err
		}
		r.endpoints = append(r.endpoints, newEndpoint(at, guard{options, remote.DefaultTransport}))
	}
	if options.Login != nil {
		r.origin().keychain = account(*options.Login)
	}
	return r, nil
}

// OpenReference returns the repository of docker://REF, and its tag or digest.
func OpenReference(reference string, options registry.Options) (r *Repository, identifier string, err error) {
	text, ok := strings.CutPrefix(reference, Scheme)
	ref, err := name.ParseReference(text)
	if !ok || err != nil {
		return nil, "", fmt.Errorf("%q is not docker://[HOST/]PATH[:TAG or @DIGEST], with a path in lower case", reference)
	}
	r, err = Open(ref.Context().Name(), options)
	return r, ref.Identifier(), err
}

func (r *Repository) origin() *endpoint { return r.endpoints[len(r.endpoints)-1] }

// String is the origin's HOST/PATH.
func (r *Repository) String() string { return r.origin().name.Name() }

// guard refuses plain HTTP unless it is allowed. It sees every request: those
// for tokens, redirects, and the library's own fallback for private addresses.
type guard struct {
	options registry.Options
	next    http.RoundTripper
}

func (g guard) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && !g.options.AllowsHTTP(req.URL.Host) {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, Permanent(fmt.Errorf("plain HTTP to %s is not allowed; %s", req.URL.Host, plainAdvice))
	}
	return g.next.RoundTrip(req)
}

const (
	plainAdvice  = "allow it with --plain-http, or with plain_http under [registry]"
	maxRedirects = 10
)

// checkRedirect lets a registry point at a blob store on a private network, but
// not at an address that only this machine can reach.
func checkRedirect(req *http.Request, via []*http.Request) error {
	switch {
	case len(via) >= maxRedirects:
		return Permanent(errors.New("too many redirects"))
	case isLocal(req.URL.Hostname()) && req.URL.Hostname() != via[0].URL.Hostname():
		return Permanent(fmt.Errorf("refused a redirect to the local address %s", req.URL.Host))
	}
	return nil
}

func isLocal(host string) bool {
	ip, err := netip.ParseAddr(host)
	ip = ip.Unmap()
	return host == "localhost" || err == nil && (ip.IsLoopback() || ip.IsLinkLocalUnicast() || ip.IsUnspecified())
}
