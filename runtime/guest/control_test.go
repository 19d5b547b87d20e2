//go:build linux

package guest_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
	"aenv/runtime/guest/internal/daemon"
)

func TestOnlyHealthAnswersBeforeInit(t *testing.T) {
	s := serve(t, daemon.Config{})
	require.NoError(t, s.client.Health(t.Context()))
	require.ErrorContains(t, s.client.Flush(t.Context()), "not been initialized")
	require.Equal(t, "unavailable", s.try("process.Process/List", object{})["code"])
	status, body := s.rest("GET", "/files?path=/etc/passwd", nil)
	require.Equal(t, 503, status)
	require.JSONEq(t, `{"code":503,"message":"the sandbox has not been initialized"}`, body)

	s.init(guest.Init{})
	require.NoError(t, s.client.Flush(t.Context()))
	require.Equal(t, 1, s.machine.syncs)
}

func TestInitMergesAndRenews(t *testing.T) {
	s := serve(t, daemon.Config{})
	before := time.Now()
	s.init(guest.Init{Env: map[string]string{"A": "1", "B": "x=\"y\"\n"}, WorkDir: s.home + "/work/dir"})
	s.init(guest.Init{Env: map[string]string{"A": "2", "C": ""}})
	_, body := s.rest("GET", "/envs", nil)
	require.JSONEq(t, `{"A":"2","B":"x=\"y\"\n","C":""}`, body)
	require.Equal(t, s.home+"/work/dir 2 x=\"y\"\n", s.run("", `printf '%s %s %s' "$PWD" "$A" "$B"`))

	require.Len(t, s.machine.times, 2)
	require.WithinRange(t, s.machine.times[0], before, s.machine.times[1])
	require.NotEqual(t, s.machine.entropy[0], s.machine.entropy[1])
}

func TestInitReplacesTheToken(t *testing.T) {
	s := start(t)
	require.NoError(t, s.client.Init(t.Context(), guest.Init{AccessToken: "new"}))
	for _, wrong := range []string{token, ""} {
		_, err := s.client.Run(t.Context(), guest.Command{Script: "true", Token: wrong})
		require.ErrorContains(t, err, "X-Access-Token is missing or wrong")
		require.Equal(t, "unauthenticated", s.try("filesystem.Filesystem/Stat", object{}, "X-Access-Token", wrong)["code"])
		for _, target := range []string{"/envs", "/files?path=/etc/passwd"} {
			status, _ := s.rest("GET", target, nil, "X-Access-Token", wrong)
			require.Equal(t, 401, status)
		}
	}
	_, err := s.client.Run(t.Context(), guest.Command{Script: "true", Token: "new"})
	require.NoError(t, err)
}

func TestInitDropsOldStreamsButNotTheirCommands(t *testing.T) {
	s := start(t)
	// Nobody reads this stream, as after a pause.
	old, pid := s.launch("head -c 64M /dev/zero; touch printed; read -r; exit 4", nil)
	s.init(guest.Init{})
	s.awaitFile("printed")
	_, err := io.Copy(io.Discard, old)
	require.ErrorIs(t, err, syscall.ECONNRESET)

	again := s.attach(pid)
	s.call("process.Process/CloseStdin", pid)
	require.EqualValues(t, 4, again.finish().end["exitCode"])
}

func TestControlIsOnlyForTheHost(t *testing.T) {
	s := serve(t, daemon.Config{Host: netip.MustParseAddr("127.0.0.2")})
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, s.client.Init(ctx, guest.Init{}), context.DeadlineExceeded)
	require.Empty(t, s.machine.times)

	host := guest.NewClient(func(ctx context.Context, port int) (net.Conn, error) {
		return (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).DialContext(ctx, "tcp", s.ports[port])
	})
	require.NoError(t, host.Init(t.Context(), guest.Init{}))
}

func TestInitOutlastsRefusedLostAndBrokenConnections(t *testing.T) {
	s := serve(t, daemon.Config{})
	var tries atomic.Int32
	client := guest.NewClient(func(ctx context.Context, port int) (net.Conn, error) {
		switch tries.Add(1) {
		case 1:
			return nil, syscall.ECONNREFUSED
		case 2:
			<-ctx.Done()
			return nil, ctx.Err()
		case 3:
			ours, theirs := net.Pipe()
			return ours, theirs.Close()
		}
		return s.dial(ctx, port)
	})
	require.NoError(t, client.Init(t.Context(), guest.Init{}))
	require.Len(t, s.machine.times, 1)
}

func TestInitGivesUpOnWhatCannotWork(t *testing.T) {
	s := serve(t, daemon.Config{})
	require.ErrorContains(t, s.client.Init(t.Context(), guest.Init{Env: map[string]string{"A=B": ""}}), `"A=B"`)
	require.ErrorContains(t, s.client.Init(t.Context(), guest.Init{Env: map[string]string{"A": strings.Repeat("x", 5<<20)}}), "exceed 4 MiB")
	s.machine.mu.Lock()
	s.machine.fail = errors.New("no clock")
	s.machine.mu.Unlock()
	require.ErrorContains(t, s.client.Init(t.Context(), guest.Init{}), "no clock")
}

func TestRun(t *testing.T) {
	s := start(t)
	run := func(ctx context.Context, script string) (guest.Result, error) {
		return s.client.Run(ctx, guest.Command{Script: script, Token: token})
	}
	result, err := run(t.Context(), "cat; echo out; echo err >/dev/stderr; exit 3")
	require.NoError(t, err)
	require.Equal(t, guest.Result{Stdout: "out\n", Stderr: "err\n", ExitCode: 3}, result)

	_, err = run(t.Context(), "head -c 17M /dev/zero")
	require.ErrorContains(t, err, "over 16 MiB")

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = run(ctx, "sleep 600")
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestClientRefusesMalformedAnswers(t *testing.T) {
	answering := func(answer string) *guest.Client {
		return guest.NewClient(func(context.Context, int) (net.Conn, error) {
			ours, theirs := net.Pipe()
			go func() {
				defer theirs.Close()
				_, _ = theirs.Read(make([]byte, 64*os.Getpagesize()))
				_, _ = io.WriteString(theirs, answer)
			}()
			return ours, nil
		})
	}
	const started = "\x00\x00\x00\x00\x16" + `{"event":{"start":{}}}`
	for body, want := range map[string]string{
		"\x00\xff\xff\xff\xff":             "exceeds the limit",
		started + "\x02\x00\x00\x00\x02{}": "ended before the command",
		started + "\x00\x00\x00\x00\x02{}": "EOF",
		"\x00\x00\x00\x00\x02{}":           "start event",
		"\x00\x00\x00\x00\x01{":            "decode frame",
	} {
		_, err := answering("HTTP/1.1 200 OK\r\n\r\n"+body).Run(t.Context(), guest.Command{})
		require.ErrorContains(t, err, want)
	}
	require.ErrorContains(t, answering("\xff\xff\xff\xff").Init(t.Context(), guest.Init{}), "exceeds the limit")
}
