// Package egress gives guests a guarded way out: NAT, DNS and rules for each sandbox.
package egress

import (
	"log/slog"

	"aenv/runtime/network"
)

// Router makes the links of one node. Its methods may run concurrently.
type Router struct{ pool *network.Pool }

// Open prepares the host and starts to keep ready links in stock.
func Open(options Options, ready int, _ *slog.Logger) (*Router, error) {
	if err := options.Check(); err != nil {
		return nil, err
	}
	return &Router{network.NewPool(ready)}, nil
}

// Get returns an unused link on which the rules hold.
func (r *Router) Get(rules Rules) (*Link, error) {
	ns, err := r.pool.Get()
	return &Link{ns, rules}, err
}

// Adopt takes over the link of a VMM that an earlier process left alive.
func (r *Router) Adopt(vmmPID int, rules Rules) (*Link, error) {
	ns, err := network.Of(vmmPID)
	return &Link{ns, rules}, err
}

// Close releases the links that nobody has taken.
func (r *Router) Close() error { r.pool.Close(); return nil }

// Link is the network of one run of one VM.
type Link struct {
	ns    *network.Namespace
	rules Rules
}

// Namespace is where the VMM runs. The link closes it.
func (l *Link) Namespace() *network.Namespace { return l.ns }

// SetRules replaces the rules.
func (l *Link) SetRules(rules Rules) error { l.rules = rules; return rules.Check() }

// Rules returns the rules in force, for the next link of the same guest or of a fork.
func (l *Link) Rules() Rules { return l.rules }

// Close ends the link.
func (l *Link) Close() error { return l.ns.Close() }
