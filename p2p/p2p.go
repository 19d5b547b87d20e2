// Package p2p lets nodes read committed chunks from each other's caches.
//
// Each pack has a home among the nodes: the one that advertises it, or else one that all
// compute from its ID. The others ask the home, and it alone asks the store. Nothing that a
// peer sends is used unverified, and nothing here writes to a repository.
package p2p

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"aenv/p2p/internal/iroh"
	"aenv/repo"
)

// Available says whether this build can do P2P.
const Available = iroh.Available

// ErrUnavailable is what Open gives unless Available.
var ErrUnavailable = errors.New("P2P is turned on, but this aenv-server was built without it: install the amd64 package, or run `make build P2P=1`, which needs Rust")

// maxAdvertised is how many of its latest packs a node advertises.
const maxAdvertised = 64

// Config describes a node's endpoint.
type Config struct {
	Listen string // HOST:PORT, of UDP
	Relay  string // the URL of an iroh relay, or empty for none
	// Patience is the longest that a peer may take to answer. Zero means 5 seconds.
	Patience time.Duration
}

// Peer is a node that may be asked, and is served.
type Peer struct {
	Key     string
	Address string   // HOST:PORT
	Packs   []string // that it has lately committed
}

// Source is what a node serves.
type Source interface {
	// ReadStored returns a stored form of each chunk, without asking any peer.
	ReadStored(ctx context.Context, chunks []repo.Chunk) ([][]byte, error)
}

// Node is one endpoint. Its methods may run concurrently.
type Node struct {
	endpoint *iroh.Endpoint
	patience time.Duration
	ctx      context.Context
	cancel   context.CancelFunc
	serving  sync.WaitGroup
	known    atomic.Pointer[directory]

	mu        sync.Mutex
	committed []repo.PackID
}

// directory is replaced, and never changed.
type directory struct {
	peers       map[iroh.Key]*peer
	advertisers map[string]*peer // by pack
}

// Open returns a node without peers, which serves nobody before Serve.
func Open(cfg Config) (*Node, error) {
	if !Available {
		return nil, ErrUnavailable
	}
	address, err := net.ResolveUDPAddr("udp", cfg.Listen)
	if err != nil {
		return nil, fmt.Errorf("p2p: %w", err)
	}
	ip, _ := netip.AddrFromSlice(address.IP)
	endpoint, err := iroh.Bind(netip.AddrPortFrom(cmp.Or(ip.Unmap(), netip.IPv4Unspecified()), uint16(address.Port)), cfg.Relay)
	if err != nil {
		return nil, fmt.Errorf("p2p: listen on UDP %s: %w", cfg.Listen, err)
	}
	n := &Node{endpoint: endpoint, patience: cmp.Or(cfg.Patience, 5*time.Second)}
	n.known.Store(new(directory))
	n.ctx, n.cancel = context.WithCancel(context.Background())
	return n, nil
}

// Key names this node to its peers, until Close.
func (n *Node) Key() string { return n.endpoint.Key.String() }

// Port is the one that it listens on.
func (n *Node) Port() uint16 { return n.endpoint.Port }

// SetPeers replaces the list of nodes, which may include this one.
func (n *Node) SetPeers(peers []Peer) {
	n.mu.Lock()
	defer n.mu.Unlock()
	old, next := n.known.Load(), &directory{map[iroh.Key]*peer{}, map[string]*peer{}}
	for _, p := range peers {
		key, err := iroh.ParseKey(p.Key)
		if err != nil {
			slog.Warn("passing over a peer", "address", p.Address, "error", err)
			continue
		} else if key == n.endpoint.Key {
			continue
		}
		if next.peers[key] = old.peers[key]; next.peers[key] == nil || next.peers[key].address != p.Address {
			next.peers[key] = newPeer(key, p.Address)
		}
		for _, pack := range p.Packs {
			next.advertisers[pack] = next.peers[key]
		}
	}
	n.known.Store(next)
	for key, p := range old.peers {
		if next.peers[key] != p {
			p.hangUp(nil)
		}
	}
}

// Advertise notes a pack that this node has committed, and so has in its cache.
func (n *Node) Advertise(pack repo.PackID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !slices.Contains(n.committed, pack) {
		n.committed = append(n.committed[max(0, len(n.committed)-maxAdvertised+1):], pack)
	}
}

// Packs returns what to tell peers of.
func (n *Node) Packs() (packs []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, pack := range n.committed {
		packs = append(packs, pack.String())
	}
	return packs
}

// Remote reports whether a pack's home is another node.
func (n *Node) Remote(pack repo.PackID) bool { return n.home(pack) != nil }

// home returns nil for this node. It never returns a peer that is being avoided.
func (n *Node) home(pack repo.PackID) (home *peer) {
	n.mu.Lock()
	own := slices.Contains(n.committed, pack)
	n.mu.Unlock()
	known, now := n.known.Load(), time.Now()
	if p := known.advertisers[pack.String()]; own {
		return nil
	} else if p != nil && !p.avoided(now) {
		return p
	}
	top := weight(n.endpoint.Key, pack)
	for key, p := range known.peers {
		if w := weight(key, pack); bytes.Compare(w[:], top[:]) > 0 && !p.avoided(now) {
			home, top = p, w
		}
	}
	return home
}

func weight(key iroh.Key, pack repo.PackID) repo.Digest { return repo.Sum(append(key[:], pack[:]...)) }

// Close ends all calls, and waits for those that it serves.
func (n *Node) Close() error {
	n.cancel()
	n.SetPeers(nil)
	n.endpoint.Close()
	n.serving.Wait()
	return nil
}
