package oss

import (
	"context"
	"crypto/rand"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo/store"
	"aenv/repo/store/oss/osstest"
	"aenv/repo/store/storetest"
)

func open(t *testing.T, location string) *Store {
	t.Helper()
	s, err := Open(t.Context(), location)
	require.NoError(t, err)
	t.Cleanup(s.transport.CloseIdleConnections)
	return s
}

func TestConformance(t *testing.T) {
	server, _ := osstest.New(t)
	storetest.Run(t, func(t *testing.T) store.Store { return open(t, server.Location(rand.Text()+"/repo")) })
}

func TestConformanceWithFaults(t *testing.T) {
	_, proxy := osstest.New(t)
	proxy.SetPlan(osstest.Random(1, 0.1))
	storetest.Run(t, func(t *testing.T) store.Store { return open(t, proxy.Location(rand.Text())) })
	t.Log(proxy.Stats().Faults)
}

func TestConformanceOnVirtualHost(t *testing.T) {
	server, _ := osstest.New(t)
	storetest.Run(t, func(t *testing.T) store.Store {
		s := open(t, strings.Replace(server.Location(rand.Text()), server.Addr, osstest.Domain, 1)+"&addressing=virtual&attempts=5")
		s.transport.Proxy = nil
		s.transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr != osstest.Bucket+"."+osstest.Domain+":80" {
				return nil, final{&net.AddrError{Err: "not the bucket's host", Addr: addr}}
			}
			return new(net.Dialer).DialContext(ctx, network, server.Addr)
		}
		return s
	})
}
