// Package registry holds the settings for reaching container registries.
// Credentials come from Docker's config.json and the helpers that it names,
// unless a caller brings its own.
package registry

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// Options say how registries are reached. The zero value asks each registry
// itself, over HTTPS unless it is on loopback.
type Options struct {
	// Mirrors are tried in order before the registry itself, for reads only. Each
	// is [REGISTRY=]HOST[:PORT][/PREFIX]; without REGISTRY it stands in for all.
	Mirrors []string `toml:"mirrors"`
	// PlainHTTP lists the hosts that may be reached without TLS, each as HOST,
	// HOST:PORT, or "*" for all.
	PlainHTTP []string `toml:"plain_http"`
	// Login, if set, is used for the registry itself, and never for a mirror.
	Login *Login `toml:"-" json:"-"`
}

// ErrUnavailable marks a failure that may pass: a registry gave no answer, or one that is not final.
var ErrUnavailable = errors.New("the registry is unavailable")

// Login is an account at a registry.
type Login struct{ Username, Password string }

// Check reports the first setting that is malformed.
func (o Options) Check() error {
	for _, host := range o.PlainHTTP {
		if _, err := name.NewRegistry(host, name.StrictValidation); err != nil {
			return fmt.Errorf(`plain HTTP is allowed by HOST, HOST:PORT or "*", not by %q`, host)
		}
	}
	_, err := o.Sources(name.DefaultRegistry + "/library/image")
	return err
}

// Sources lists where a repository, given as HOST/PATH, is read from: its
// mirrors, and last itself.
func (o Options) Sources(repository string) ([]string, error) {
	host, path, _ := strings.Cut(repository, "/")
	var sources []string
	for _, mirror := range o.Mirrors {
		origin, place, err := parseMirror(mirror)
		if err != nil {
			return nil, fmt.Errorf("mirror %q is not [REGISTRY=]HOST[:PORT][/PREFIX]: %w", mirror, err)
		}
		if origin == "" || origin == host {
			sources = append(sources, place+"/"+path)
		}
	}
	return append(sources, repository), nil
}

func parseMirror(mirror string) (origin, place string, err error) {
	origin, place, found := strings.Cut(mirror, "=")
	if !found {
		origin, place = "", mirror
	} else if r, err := name.NewRegistry(origin, name.StrictValidation); err != nil {
		return "", "", err
	} else {
		origin = r.RegistryStr() // docker.io has two names
	}
	if scheme, _, found := strings.Cut(place, "://"); found {
		return "", "", fmt.Errorf("leave out %s://", scheme)
	}
	place = strings.TrimSuffix(place, "/")
	host, _, _ := strings.Cut(place, "/")
	r, err := name.NewRepository(place+"/image", name.StrictValidation)
	if err == nil && r.RegistryStr() != host && host != "docker.io" {
		err = fmt.Errorf("host %q needs a dot or a port", host)
	}
	return origin, place, err
}

// AllowsHTTP reports whether HOST or HOST:PORT may be reached without TLS.
func (o Options) AllowsHTTP(address string) bool {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	if ip, err := netip.ParseAddr(host); host == "localhost" || err == nil && ip.IsLoopback() {
		return true
	}
	return slices.ContainsFunc(o.PlainHTTP, func(allowed string) bool {
		return allowed == "*" || strings.EqualFold(allowed, address) || strings.EqualFold(allowed, host)
	})
}
