package oss

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/pem"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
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

func get(t *testing.T, s *Store, key string) string {
	t.Helper()
	data, err := s.Get(t.Context(), key, 0, math.MaxInt64)
	require.NoError(t, err)
	return string(data)
}

func keys(ctx context.Context, s *Store) (keys []string, _ error) {
	for o, err := range s.List(ctx, "", "") {
		if err != nil {
			return keys, err
		}
		keys = append(keys, o.Key)
	}
	return keys, nil
}

// mock returns a store whose service is handler, for answers that no real one here gives.
func mock(t *testing.T, handler http.HandlerFunc) *Store {
	t.Helper()
	require.NoError(t, osstest.Setenv())
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return open(t, "s3://bucket/p?region=here&attempts=2&endpoint="+server.URL)
}

func TestConformance(t *testing.T) {
	server, _ := osstest.New(t)
	storetest.Run(t, func(t *testing.T) store.Store { return open(t, server.Location(rand.Text()+"/repo")) })
}

func TestConformanceWithFaults(t *testing.T) {
	_, proxy := osstest.New(t)
	proxy.SetPlan(osstest.Random(1, 0.1))
	storetest.Run(t, func(t *testing.T) store.Store { return open(t, proxy.Location(rand.Text())) })
	require.NotEmpty(t, proxy.Stats().Faults)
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

func TestTLS(t *testing.T) {
	server, proxy := osstest.New(t)
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: proxy.Addr})
	var protocol atomic.Value
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		protocol.Store(r.Proto)
		forward.ServeHTTP(w, r)
	}))
	front.EnableHTTP2 = true
	front.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	front.StartTLS()
	defer front.Close()
	location := strings.Replace(server.Location("p"), "http://"+server.Addr, front.URL, 1)

	err := open(t, location).Put(t.Context(), "key", nil)
	require.ErrorContains(t, err, "certificate")
	require.NotContains(t, err.Error(), "gave up")

	bundle := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw}), 0o600))
	t.Setenv("AWS_CA_BUNDLE", bundle)
	headers := make(chan http.Header, 2)
	proxy.SetPlan(func(r osstest.Request) osstest.Fault {
		headers <- r.Header.Clone()
		return osstest.None
	})
	s := open(t, location+"&attempts=1")
	require.NoError(t, s.Put(t.Context(), "key", []byte("value")))
	require.Equal(t, "value", get(t, s, "key"))
	require.Equal(t, "HTTP/1.1", protocol.Load())
	put := <-headers
	require.Equal(t, "UNSIGNED-PAYLOAD", put.Get("X-Amz-Content-Sha256"), "TLS protects the body, so it is not hashed")
	for _, header := range []http.Header{put, <-headers} {
		for name := range header {
			require.NotRegexp(t, "(?i)checksum|trailer|md5|content-encoding", name)
		}
	}
}

func TestLimits(t *testing.T) {
	server, proxy := osstest.New(t)
	s := open(t, proxy.Location("p"))
	huge := make([]byte, maxObject+1)
	require.ErrorContains(t, s.Put(t.Context(), "key", huge), "limit of 256 MiB")
	require.ErrorContains(t, s.Create(t.Context(), "key", huge), "limit of 256 MiB")
	require.ErrorContains(t, s.Put(t.Context(), strings.Repeat("k", maxKey-1), nil), "limit of 1024 bytes")
	require.ErrorContains(t, s.Put(t.Context(), "a\nb", nil), "control character")
	_, err := s.Get(t.Context(), "key", 0, -1)
	require.ErrorContains(t, err, "negative length")
	require.Zero(t, proxy.Stats().Total)

	require.NoError(t, s.Put(t.Context(), "key", nil))
	require.NoError(t, os.Truncate(filepath.Join(server.Dir, "p/key"), maxObject+1))
	_, err = s.Get(t.Context(), "key", 0, math.MaxInt64)
	require.ErrorContains(t, err, "limit of 256 MiB")
}
