package e2e

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/server/v3/embed"
	"golang.org/x/sync/errgroup"

	"aenv/internal/cluster"
	"aenv/p2p"
	"aenv/repo"
	"aenv/server/api"
)

// ownEtcd runs one that is no scheduler's.
func ownEtcd(t *testing.T) func(ip string) string {
	return func(ip string) string {
		c := embed.NewConfig()
		c.Dir, c.LogLevel = t.TempDir(), "fatal"
		c.ListenClientUrls, c.ListenPeerUrls = []url.URL{{Scheme: "http", Host: ip + ":2379"}}, []url.URL{{Scheme: "http", Host: ip + ":2380"}}
		e, err := embed.StartEtcd(c)
		require.NoError(t, err)
		t.Cleanup(e.Close)
		<-e.Server.ReadyNotify()
		return c.ListenClientUrls[0].String()
	}
}

// liar answers every request with wrong bytes.
type liar struct{ asked atomic.Int64 }

func (l *liar) ReadStored(_ context.Context, chunks []repo.Chunk) (wrong [][]byte, _ error) {
	l.asked.Add(1)
	for _, c := range chunks {
		wrong = append(wrong, slices.Repeat([]byte{0xaa}, int(c.Size)))
	}
	return wrong, nil
}

// addLiar enters one into the cluster, under several keys so that it is the home of nearly every pack.
func (f *fleet) addLiar() *liar {
	l := new(liar)
	for i := range 12 {
		endpoint, err := p2p.Open(p2p.Config{Listen: f.ip(1) + ":0"})
		require.NoError(f.t, err)
		f.t.Cleanup(func() { endpoint.Close() })
		var peers []p2p.Peer
		for _, n := range f.view.Nodes() {
			if n.PeerKey != "" {
				peers = append(peers, p2p.Peer{Key: n.PeerKey, Address: n.PeerAddress})
			}
		}
		endpoint.SetPeers(peers)
		endpoint.Serve(l)
		address := fmt.Sprint(f.ip(1), ":", endpoint.Port())
		_, err = f.store.Join(f.t.Context(), cluster.Member{ID: fmt.Sprint("liar", i), Address: address, Draining: true, PeerKey: endpoint.Key(), PeerAddress: address}, time.Hour, quietLog)
		require.NoError(f.t, err)
	}
	return l
}

func TestP2P(t *testing.T) {
	if !p2p.Available {
		t.Skip("SKIPPED: this build has no iroh; `make test` has")
	}
	f := newFleet(t, true, 1, ownEtcd(t))
	const job = `python3 -c 'import json, sqlite3, ssl' && cat /usr/bin/{git,perl,python3} | md5sum`
	first := f.addNodes(1, noPools)[0]
	b := f.createOn(t, first)
	want := b.run(job)
	require.NoError(t, f.Delete(t.Context(), b.SandboxID))
	await(t, "the warming, whose reads are not to be counted", func() bool { return strings.Contains(first.logs(), "warmed a template") })

	// start runs the job on nodes with empty caches at once, and returns what they fetched from the store.
	start := func(members ...*member) int64 {
		time.Sleep(2 * time.Second) // for each to hear of the others
		f.proxy.ResetStats()
		var starts errgroup.Group
		for _, m := range members {
			starts.Go(func() error {
				sandbox, err := m.Create(t.Context(), api.NewSandbox{TemplateID: "base", Timeout: anHour})
				if err != nil {
					return err
				}
				result, err := f.Run(t.Context(), sandbox, job)
				if err != nil || result.Stdout != want+"\n" {
					return fmt.Errorf("the job gave %v and %w", result, err)
				}
				return f.Delete(t.Context(), sandbox.SandboxID)
			})
		}
		require.NoError(t, starts.Wait())
		total := f.proxy.Stats().Total
		t.Logf("%d nodes fetched %d bytes in %d requests", len(members), total.BytesOut, total.Requests)
		return total.BytesOut
	}
	keyed := func(members []*member) []*member {
		for _, m := range members {
			await(t, "the node's key", func() bool { return f.view.Node(m.id).PeerKey != "" })
		}
		return members
	}
	alone := start(f.addNodes(1, noPools)[1])
	three := keyed(f.addNodes(3, "p2p = true"+noPools)[2:])
	require.LessOrEqual(t, float64(start(three...)), 1.3*float64(alone))
	for _, m := range three {
		overview, err := m.Overview(t.Context())
		require.NoError(t, err)
		require.Positive(t, overview.Storage.FromPeers)
	}

	victim := keyed(f.addNodes(1, "p2p = true"+noPools)[5:])[0]
	lies := f.addLiar()
	start(victim)
	require.Positive(t, lies.asked.Load())
	victim.aenvRepo(t, "verify")
}
