package oss

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/repo/store"
	"aenv/repo/store/oss/osstest"
)

func TestReadOutlastsFaults(t *testing.T) {
	server, proxy := osstest.New(t)
	require.NoError(t, open(t, server.Location("p")).Put(t.Context(), "key", []byte("0123456789")))
	for fault, want := range map[osstest.Fault]string{
		osstest.SlowDown:    "503 SlowDown",
		osstest.Reset:       "reset",
		osstest.WholeObject: "asked for bytes=2-5, and got status 200",
		osstest.WrongRange:  `Content-Range "bytes 1-4/10"`,
		osstest.CutBody:     "ended after 2 of 4 bytes",
		osstest.StalledBody: "no progress for 1s",
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			proxy, err := osstest.NewProxy(server)
			require.NoError(t, err)
			defer proxy.Close()
			proxy.SetPlan(osstest.First(3, osstest.Get, fault))
			_, err = open(t, proxy.Location("p")+"&timeout=1s&attempts=2").Get(t.Context(), "key", 2, 4)
			require.ErrorContains(t, err, "gave up after 2 attempts")
			require.ErrorContains(t, err, want)
			data, err := open(t, proxy.Location("p")+"&timeout=1s").Get(t.Context(), "key", 2, 4)
			require.NoError(t, err)
			require.Equal(t, "2345", string(data))
			require.Equal(t, 3, proxy.Stats().Faults[fault])
		})
	}
	_, err := open(t, proxy.Location("p")).Get(t.Context(), "key", -4, 4)
	require.NoError(t, err)
	require.Equal(t, osstest.Count{Requests: 1, BytesOut: 4}, proxy.Stats().Total)
}

func TestCheckReply(t *testing.T) {
	const refused = -1
	for _, c := range []struct {
		span
		status       int
		contentRange string
		body, want   int64
	}{
		{span{2, 4}, 206, "bytes 2-5/10", 4, 4},
		{span{2, 4}, 206, "bytes 2-5/10", -1, 4},
		{span{8, 4}, 206, "bytes 8-9/10", 2, 2},
		{span{-4, 2}, 206, "bytes 6-9/10", 4, 2},
		{span{0, 99}, 200, "", 10, 10},
		{span{-99, 4}, 200, "", 10, 4},
		{span{5, 1}, 200, "", 0, 0},
		{span{2, 4}, 200, "", 10, refused},
		{span{2, 4}, 200, "", 4, refused},
		{span{0, 4}, 200, "", -1, refused},
		{span{0, 4}, 206, "", 4, refused},
		{span{0, 4}, 204, "", 0, refused},
		{span{2, 4}, 206, "bytes 2-4/10", 3, refused},
		{span{2, 4}, 206, "bytes 2-5/10", 3, refused},
		{span{2, 4}, 206, "bytes 2-5/10", 0, refused},
		{span{2, 4}, 200, "bytes 2-5/10", 0, refused},
		{span{2, 4}, 206, "bytes 2-5/4", 4, refused},
		{span{2, 4}, 206, "bytes 2-5/*", 4, refused},
		{span{-4, 4}, 206, "bytes 0-3/10", 4, refused},
	} {
		n, err := c.checkReply(c.status, c.contentRange, c.body)
		if err != nil {
			n = refused
		}
		require.Equal(t, c.want, n, "%s: %d %q %d", c.span, c.status, c.contentRange, c.body)
	}
	require.NoError(t, span{10, 1}.checkEmpty("bytes */10"))
	require.Error(t, span{9, 1}.checkEmpty("bytes */10"))
}

func TestOnlyNoSuchKeyIsAbsence(t *testing.T) {
	_, proxy := osstest.New(t)
	s := open(t, proxy.Location("p")+"&attempts=2")
	for _, fault := range []osstest.Fault{osstest.Denied, osstest.BareNotFound, osstest.SlowDown, osstest.Reset, osstest.CutBody} {
		proxy.SetPlan(func(osstest.Request) osstest.Fault { return fault })
		_, err := s.Get(t.Context(), "absent", 0, 1)
		require.Error(t, err)
		require.NotErrorIs(t, err, store.ErrNotFound, fault)
	}
	proxy.SetPlan(osstest.First(1, osstest.Delete, osstest.BareNotFound))
	require.Error(t, s.Delete(t.Context(), "absent"))
}

func TestDenialIsTriedThreeTimes(t *testing.T) {
	_, proxy := osstest.New(t)
	s := open(t, proxy.Location("p"))
	proxy.SetPlan(osstest.First(5, osstest.Put, osstest.Denied))
	require.ErrorContains(t, s.Put(t.Context(), "key", nil), "permission denied")
	require.NoError(t, s.Put(t.Context(), "key", nil))
	require.EqualValues(t, 6, proxy.Stats().Total.Requests)
}

func TestOutage(t *testing.T) {
	_, proxy := osstest.New(t)
	for outage, want := range map[osstest.Outage]string{osstest.Refuse: "gave up", osstest.Hang: "no progress for 50ms"} {
		proxy.SetOutage(outage)
		_, err := open(t, proxy.Location("p")+"&attempts=2&timeout=50ms").Get(t.Context(), "key", 0, 1)
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, context.Canceled)

		s := open(t, proxy.Location("p"))
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		require.ErrorIs(t, s.Put(ctx, "key", nil), context.DeadlineExceeded)
		cancel()

		proxy.ResetStats()
		done := make(chan error)
		go func() { done <- s.Put(t.Context(), "key", []byte(want)) }()
		require.Eventually(t, func() bool { return proxy.Stats().Kinds[osstest.Put].Requests > 0 }, time.Minute, time.Millisecond)
		proxy.SetOutage(osstest.Up)
		require.NoError(t, <-done)
		require.Equal(t, want, get(t, s, "key"))
	}
}

func TestBackoffGrowsWithJitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Store{settings: settings{attempts: 20}}
		var waits []time.Duration
		last := time.Now()
		require.ErrorIs(t, s.do(t.Context(), "read", "key", func() error {
			waits, last = append(waits, time.Since(last)), time.Now()
			return io.ErrUnexpectedEOF
		}), io.ErrUnexpectedEOF)
		require.Len(t, waits, 20)
		require.IsIncreasing(t, waits[:9])
		for _, wait := range waits[10:] {
			require.True(t, wait >= maxBackoff/2 && wait <= maxBackoff, wait)
		}
		require.NotEqual(t, waits[10:15], waits[15:])
	})
}

// slowLink moves one byte a second in each direction, and echoes the request.
type slowLink struct {
	ctx context.Context
	io.Reader
}

func (l slowLink) Read(p []byte) (int, error) {
	time.Sleep(time.Second)
	if l.ctx.Err() != nil {
		return 0, context.Cause(l.ctx)
	}
	return l.Reader.Read(p[:1])
}

func (slowLink) RoundTrip(r *http.Request) (*http.Response, error) {
	data, err := io.ReadAll(slowLink{r.Context(), r.Body})
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(slowLink{r.Context(), strings.NewReader(string(data))})}, err
}

func TestSlowTransferOutlivesTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		want := strings.Repeat("x", 100)
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "/", strings.NewReader(want))
		require.NoError(t, err)
		resp, err := watchedClient{slowLink{}, 3 * time.Second}.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		got, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		require.Equal(t, want, string(got))
	})
}

func TestParallelReadsKeepTheirConnections(t *testing.T) {
	const readers = 64
	var (
		arrived sync.WaitGroup
		mu      sync.Mutex
	)
	clients := map[string]bool{}
	s := mock(t, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		clients[r.RemoteAddr] = true
		mu.Unlock()
		arrived.Done()
		arrived.Wait()
		w.Header().Set("Content-Range", "bytes 2-5/10")
		w.WriteHeader(http.StatusPartialContent)
		fmt.Fprint(w, "2345")
	})
	for range 3 {
		arrived.Add(readers)
		var g errgroup.Group
		for range readers {
			g.Go(func() error {
				_, err := s.Get(t.Context(), "key", 2, 4)
				return err
			})
		}
		require.NoError(t, g.Wait())
	}
	require.Len(t, clients, readers)
}
