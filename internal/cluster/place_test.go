package cluster

import (
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPlacement(t *testing.T) {
	node := func(id string, freeGiB int64, change func(*Member)) *Node {
		n := &Node{Member: Member{ID: id, Identity: "new", CPUs: 16, TotalMemory: 64 << 30, FreeMemory: freeGiB << 30}}
		change(&n.Member)
		return n
	}
	nodes := []*Node{
		node("roomy", 50, func(*Member) {}),
		node("cached", 40, func(m *Member) { m.Templates = []string{"task"} }),
		node("cached but full", 5, func(m *Member) { m.Templates = []string{"task", "rare"} }),
		node("old", 10, func(m *Member) { m.Identity = "old" }),
		node("draining", 64, func(m *Member) { m.Draining = true }),
	}
	now := time.Now()
	for want, w := range map[string]Wish{
		"roomy": {Template: "rare"}, "cached": {Template: "task"}, "old": {Identity: "old"},
		"cached but full": {Not: []string{"roomy", "cached"}, Unfit: []string{"old"}},
	} {
		require.Equal(t, want, NewPlacer(nil).among(nodes, w, now).ID)
	}
	require.Nil(t, NewPlacer(nil).among(nodes, Wish{Unfit: []string{"old", "new"}}, now))

	p, counts := NewPlacer(nil), map[string]int{}
	for range 100 {
		counts[p.among(nodes, Wish{Template: "task"}, now).ID]++
	}
	require.Greater(t, counts["roomy"], 20, "a burst does not all go to the best node")
	require.Greater(t, counts["cached"], counts["roomy"])
	require.Equal(t, "cached", p.among(nodes, Wish{Template: "task"}, now.Add(unseenFor)).ID)
}

func TestOnlyTheSameTokenGetsThrough(t *testing.T) {
	secret := func(letter string) *Secret {
		s, err := NewSecret(strings.Repeat(letter, minToken))
		require.NoError(t, err)
		return s
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	server.TLS = secret("a").TLS()
	server.StartTLS()
	defer server.Close()
	call := func(config *tls.Config) error {
		c := Caller{Transport: &http.Transport{TLSClientConfig: config}}
		_, err := c.Call(t.Context(), http.MethodGet, server.Listener.Addr().String(), "/", nil, nil)
		return err
	}
	require.NoError(t, call(secret("a").TLS()))
	require.Error(t, call(secret("b").TLS()))
	trusting := secret("b").TLS()
	trusting.InsecureSkipVerify = true
	require.Error(t, call(trusting))
	require.Error(t, call(&tls.Config{InsecureSkipVerify: true}))
	_, err := NewSecret("short")
	require.ErrorContains(t, err, "32 or more characters")
}
