//go:build linux

package guest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
	"aenv/runtime/guest/internal/daemon"
)

func (s *sandbox) daemon() *guest.Daemon {
	return guest.NewDaemon(&http.Transport{DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
		if address != "guest:49983" {
			return nil, errors.New("a request for " + address)
		}
		return s.dial(ctx, guest.Port)
	}}, token)
}

func TestDaemonFeedsAndReattaches(t *testing.T) {
	s := start(t)
	d, ctx := s.daemon(), t.Context()
	p, err := d.Start(ctx, guest.Command{
		Args: []string{"sh", "-c", `cat >got; echo "$A $PWD"; echo err >&2; exit 7`}, Env: map[string]string{"A": "a b"}, Dir: "~", Stdin: true,
	})
	require.NoError(t, err)
	p.Close()
	input := noise(3 << 20)
	require.NoError(t, d.SendStdin(ctx, p.PID, []byte(input)))
	p, err = d.Attach(ctx, p.PID)
	require.NoError(t, err)
	require.NoError(t, d.CloseStdin(ctx, p.PID))
	var stdout, stderr strings.Builder
	exit, err := p.Wait(&stdout, &stderr)
	require.NoError(t, err)
	require.Equal(t, []any{guest.Exit{Code: 7}, "a b " + s.home + "\n", "err\n"}, []any{exit, stdout.String(), stderr.String()})
	require.True(t, input == s.read(s.home+"/got"))
}

func TestDaemonDrivesATerminal(t *testing.T) {
	s := start(t)
	d, ctx := s.daemon(), t.Context()
	p, err := d.Start(ctx, guest.Command{Terminal: &guest.Size{Cols: 80, Rows: 24}})
	require.NoError(t, err)
	require.NoError(t, d.Resize(ctx, p.PID, guest.Size{Cols: 99, Rows: 33}))
	require.NoError(t, d.SendKeys(ctx, p.PID, []byte("echo $(stty size) $TERM; exit 3\r")))
	var screen strings.Builder
	exit, err := p.Wait(&screen, nil)
	require.NoError(t, err)
	require.Equal(t, 3, exit.Code)
	require.Contains(t, screen.String(), "33 99 xterm-256color")
}

func TestDaemonReportsSignalsAndTimeouts(t *testing.T) {
	s := start(t)
	d, ctx := s.daemon(), t.Context()
	p, err := d.Start(ctx, guest.Command{Args: []string{"sleep", "600"}})
	require.NoError(t, err)
	require.ErrorIs(t, d.SendStdin(ctx, p.PID, []byte("x")), guest.ErrStdinClosed)
	require.ErrorContains(t, d.Signal(ctx, p.PID, syscall.SIGSTOP), "signal must be")
	require.NoError(t, d.Signal(ctx, p.PID, syscall.SIGTERM))
	exit, err := p.Wait(nil, nil)
	require.NoError(t, err)
	require.Equal(t, guest.Exit{Code: -1, Signal: syscall.SIGTERM}, exit)
	require.ErrorIs(t, d.Signal(ctx, p.PID, syscall.SIGINT), guest.ErrNotFound)

	_, err = d.Run(ctx, guest.Command{Args: []string{"sleep", "600"}, Timeout: 50 * time.Millisecond})
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

type counter struct{ n int }

func (c *counter) Write(b []byte) (int, error) { c.n += len(b); return len(b), nil }

func TestDaemonIsWaitedFor(t *testing.T) {
	s := serve(t, daemon.Config{Stall: time.Millisecond})
	s.init(guest.Init{})
	p, err := s.daemon().Start(t.Context(), guest.Command{Args: []string{"head", "-c", "32M", "/dev/zero"}})
	require.NoError(t, err)
	time.Sleep(300 * time.Millisecond)
	var got counter
	_, err = p.Wait(&got, nil)
	require.NoError(t, err)
	require.Equal(t, 32<<20, got.n)
}

func TestDaemonFiles(t *testing.T) {
	s := start(t)
	d, ctx := s.daemon(), t.Context()
	for range 2 {
		require.NoError(t, d.MakeDir(ctx, "", "a/b"))
	}
	require.NoError(t, d.Upload(ctx, "user", "a/c d?/f", strings.NewReader("text")))
	entry, err := d.Stat(ctx, "", "~/a/c d?/f")
	require.NoError(t, err)
	require.WithinDuration(t, time.Now(), entry.Modified, time.Hour)
	require.Equal(t, guest.Entry{Path: s.home + "/a/c d?/f", Size: 4, Mode: 0o644, Owner: entry.Owner, Group: entry.Group, Modified: entry.Modified}, entry)
	entry, err = d.Stat(ctx, "", "a/b")
	require.NoError(t, err)
	require.Equal(t, fs.ModeDir|0o755, entry.Mode)
	body, err := d.Download(ctx, "", "a/c d?/f")
	require.NoError(t, err)
	defer body.Close()
	text, err := io.ReadAll(body)
	require.NoError(t, err)
	require.Equal(t, "text", string(text))
}

// answers is a transport whose replies are fixed by path.
type answers map[string]answer

type answer struct {
	status int
	body   string
}

func (a answers) RoundTrip(r *http.Request) (*http.Response, error) {
	reply := a[r.URL.Path]
	return &http.Response{StatusCode: reply.status, Body: io.NopCloser(strings.NewReader(reply.body))}, nil
}

func TestDaemonErrorsAreToldApart(t *testing.T) {
	s := start(t)
	d, ctx := s.daemon(), t.Context()
	failure := func(_ any, err error) error { return err }
	const gone = `{"code":502,"message":"The sandbox was not found"}`
	via := func(a answers) *guest.Daemon { return guest.NewDaemon(a, "") }
	for want, errs := range map[error][]error{
		guest.ErrNotFound: {
			failure(d.Stat(ctx, "", "none")), failure(d.Download(ctx, "", "none")), failure(d.DownloadTree(ctx, "", "none")), failure(d.Attach(ctx, 1)),
			d.Copy(ctx, guest.Copy{Source: "none", Destination: "x"}, archive("a=1")),
		},
		guest.ErrUnknownUser: {
			failure(d.Stat(ctx, "ghost", "")), d.Upload(ctx, "user:ghost", "f", nil), failure(d.Run(ctx, guest.Command{User: "ghost"})),
			d.Copy(ctx, guest.Copy{Source: "a", Destination: "x", Owner: "ghost"}, archive("a=1")),
		},
		guest.ErrNoProgram: {failure(d.Run(ctx, guest.Command{Args: []string{"none"}})), failure(d.Run(ctx, guest.Command{Args: []string{"/none"}}))},
		guest.ErrGone: {
			failure(via(answers{"/files": {502, gone}}).Download(ctx, "", "f")),
			failure(via(answers{"/process.Process/Start": {200, "\x00"}, "/health": {502, gone}}).Run(ctx, guest.Command{})),
		},
		nil: {
			failure(d.Run(ctx, guest.Command{Dir: "none"})),
			failure(via(answers{"/files": {502, `{"code":502,"message":"port is not open\u001b[2J"}`}}).Download(ctx, "", "f")),
			failure(via(answers{"/files": {401, `{"code":401,"message":"X-Access-Token is missing or wrong"}`}}).Download(ctx, "", "f")),
			failure(via(answers{"/filesystem.Filesystem/Stat": {200, "{}" + strings.Repeat(" ", 2<<20)}}).Stat(ctx, "", "f")),
		},
	} {
		for _, err := range errs {
			require.Error(t, err)
			require.NotContains(t, err.Error(), "\x1b")
			for _, kind := range []error{guest.ErrNotFound, guest.ErrUnknownUser, guest.ErrNoProgram, guest.ErrGone} {
				require.Equal(t, errors.Is(want, kind), errors.Is(err, kind), "%v, as %v", err, kind)
			}
		}
	}
}

func TestMetricsArrive(t *testing.T) {
	m, err := start(t).client.Metrics(t.Context())
	require.NoError(t, err)
	require.Equal(t, guest.Metrics{CPUBusy: 1, CPUTotal: 2, CPUs: 3, MemUsed: 4, MemTotal: 5, MemCache: 6, DiskUsed: 7, DiskTotal: 8 << 40}, m)
}

func TestBadDrivesAreRefused(t *testing.T) {
	s := start(t)
	for want, drive := range map[string]guest.Drive{
		"from 1 to 25":     {Path: "/data"},
		"must be absolute": {Disk: 1, Path: "data"},
		`on "/data/.."`:    {Disk: 1, Path: "/data/.."},
		`on "/proc/x"`:     {Disk: 1, Path: "/proc/x"},
		"stay on its disk": {Disk: 1, Path: "/data", SubPath: "a/../.."},
	} {
		require.ErrorContains(t, s.client.Init(t.Context(), guest.Init{Drives: []guest.Drive{drive}}), want)
	}
}

func portOf(address string) int { return int(netip.MustParseAddrPort(address).Port()) }

func TestDialLoopback(t *testing.T) {
	s := start(t)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { // answers only once the request has ended
		if conn, err := l.Accept(); err == nil {
			defer conn.Close()
			request, _ := io.ReadAll(conn)
			_, _ = conn.Write(bytes.ToUpper(request))
		}
	}()
	port := portOf(l.Addr().String())
	ctx, cancel := context.WithCancel(t.Context())
	conn, err := s.client.DialLoopback(ctx, port)
	cancel()
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, strings.Repeat("ping", 1<<20))
	require.NoError(t, err)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	reply, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.True(t, strings.Repeat("PING", 1<<20) == string(reply))

	l.Close()
	for _, port := range []int{port, portOf(s.ports[guest.Port]), portOf(s.ports[guest.ControlPort]), guest.ControlPort} {
		_, err = s.client.DialLoopback(t.Context(), port)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
}

func TestVariablesNeedNoTokenFromInside(t *testing.T) {
	s := start(t)
	inside := &http.Transport{DialContext: (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).DialContext}
	status := func(via http.RoundTripper, host, target, token string) int {
		req := s.request("GET", target, nil, "X-Access-Token", token)
		req.Host = host
		resp, err := via.RoundTrip(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		return resp.StatusCode
	}
	require.Equal(t, 200, status(inside, "localhost:49983", "/envs", ""))
	require.Equal(t, 200, status(inside, "localhost:49983", "/envs", token))
	require.Equal(t, 401, status(inside, "localhost:49983", "/envs", "wrong"))
	require.Equal(t, 401, status(inside, "page.test:49983", "/envs", ""))
	require.Equal(t, 401, status(inside, "localhost:49983", "/aenv/tree?path="+os.DevNull, ""))
	require.Equal(t, 401, status(s.http.Transport, "localhost:49983", "/envs", ""))
}
