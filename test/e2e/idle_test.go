package e2e

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
	"aenv/server/api"
)

func (b *box) awaitIdle() {
	b.t.Helper()
	await(b.t, "an idle pause", func() bool { return b.info().Idle })
}

func (b *box) daemon() *guest.Daemon {
	return guest.NewDaemon(b.node.Transport(b.Sandbox), b.EnvdAccessToken)
}

// staysAwake fails if the sandbox is paused within several times its policy of 1 s.
func (b *box) staysAwake(why string) {
	b.t.Helper()
	before := strings.Count(b.node.logs(), "idle sandbox="+b.SandboxID)
	time.Sleep(4 * time.Second)
	require.Equal(b.t, before, strings.Count(b.node.logs(), "idle sandbox="+b.SandboxID), why)
}

func TestOnlyASandboxWithNothingToDoIsIdle(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[sandbox]\nidle_pause = '1s'\n"+noPools)
	never := n.createWith(t, api.NewSandbox{TemplateID: "base", IdlePause: new(int64(0))})
	b := n.create(t, "base")
	b.startCounter()
	b.awaitIdle()
	require.Contains(t, n.logs(), "idle sandbox="+b.SandboxID)
	await(t, "its VMM to go", func() bool { return len(n.processes()) == 2 })
	require.False(t, never.info().Idle)

	p, err := b.daemon().Start(t.Context(), guest.Command{Script: "sleep 600"})
	require.NoError(t, err)
	p.Close()
	b.staysAwake("a command runs, though nobody follows it")
	require.NoError(t, b.daemon().Signal(t.Context(), p.PID, 9))

	b.run(`bash -c 'until [ -e stop ]; do :; done' &>/dev/null &`)
	b.staysAwake("a background process computes")
	b.run("touch stop")

	body, upload := io.Pipe()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://guest/files?path=slow", body)
	require.NoError(t, err)
	req.Header = http.Header{"X-Access-Token": {b.EnvdAccessToken}, "Content-Type": {"application/octet-stream"}}
	go func() {
		defer upload.Close()
		_, _ = io.WriteString(upload, "begun")
		time.Sleep(4 * time.Second)
	}()
	resp, err := n.Transport(b.Sandbox).RoundTrip(req)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	require.Equal(t, http.StatusOK, resp.StatusCode, "an open connection is not cut")

	// Requests that come about as it falls asleep are only delayed.
	for i, wait := range []time.Duration{1150, 1250, 1350, 1450} {
		require.Equal(t, string(rune('1'+i)), b.run(count))
		time.Sleep(wait * time.Millisecond)
	}
}

func TestAnIdleSandboxLivesAsARunningOne(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	b := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, IdlePause: new(int64(1)), AutoPause: new(false)})
	b.startCounter()
	b.awaitIdle()
	b.checkpoint()
	child := b.fork(1)[0]
	b.resume()
	require.True(t, b.info().Idle, "none of that wakes it")
	require.Equal(t, "1", child.run(count))
	child.awaitIdle()

	before := b.info()
	n.process.Kill()
	n.start(t)
	restarted := b.info()
	require.Equal(t, "running", restarted.State)
	require.True(t, restarted.EndAt.After(before.EndAt), "it gets the time back that the node was down")
	require.Equal(t, "1", b.run(count))
	require.Equal(t, []any{before.StartedAt, restarted.EndAt}, []any{b.info().StartedAt, b.info().EndAt})
	b.awaitIdle()
	b.rollback(1)
	require.Equal(t, "1", b.run(count))

	b.awaitIdle()
	b.pause()
	b.awaitDurable()
	_, err := n.Run(t.Context(), b.Sandbox, "true")
	require.ErrorContains(t, err, "was not found", "a pause on request is not undone by traffic")
	b.resume()
	require.Equal(t, "2", b.run(count))

	require.NoError(t, n.SetTimeout(t.Context(), child.SandboxID, 0))
	await(t, "its expiry", func() bool {
		ending, _ := n.Ending(t.Context(), child.SandboxID)
		return ending.Reason == api.Expired
	})
}
