package server

import (
	"context"
	"slices"
	"time"

	"aenv/internal/cluster"
	"aenv/internal/wait"
	"aenv/p2p"
)

const peeringPeriod = 500 * time.Millisecond

// peering is what the block server has for other nodes.
type peering struct {
	key   string
	packs []string
}

// keepPeers tells the block server of the cluster's other nodes, and those of it, until ctx ends.
func (m *member) keepPeers(ctx context.Context) {
	view := m.store.Watch(ctx, true, m.host.Log)
	var told string // the key of the server that has the present list, which is new with each server
	var known []*cluster.Node
	for wait.For(ctx, peeringPeriod) {
		status, err := m.host.Blocks.Status(ctx)
		if err != nil {
			continue
		}
		m.peering.Store(&peering{status.Peering.Key, status.Peering.Packs})
		var peers []p2p.Peer
		nodes := view.Nodes()
		for _, n := range nodes {
			if n.PeerKey != "" {
				peers = append(peers, p2p.Peer{Key: n.PeerKey, Address: n.PeerAddress, Packs: n.Packs})
			}
		}
		if (told != status.Peering.Key || !slices.Equal(nodes, known)) && m.host.Blocks.SetPeers(ctx, peers) == nil {
			told, known = status.Peering.Key, nodes
		}
	}
}
