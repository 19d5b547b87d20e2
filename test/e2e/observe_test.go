package e2e

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/client"
)

func TestMetricsLogsAndNodes(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[sandbox]\nmetrics_interval = \"1s\"\n")
	b := n.create(t, "base")
	latest := func() (api.Metric, int) {
		metrics, err := n.Metrics(t.Context(), b.SandboxID)
		require.NoError(t, err)
		if len(metrics) == 0 {
			return api.Metric{}, 0
		}
		return metrics[len(metrics)-1], len(metrics)
	}
	var before api.Metric
	await(t, "a sample", func() bool { before, _ = latest(); return before.CPUCount == 2 })
	// The kernel does not count the free pages that each CPU keeps at hand, so little memory would not show.
	b.run("fallocate -l 64M file; fallocate -l 128M /dev/shm/file; setsid sh -c 'while :; do :; done' &>/dev/null &")
	await(t, "a sample that shows the work", func() bool {
		m, _ := latest()
		return m.DiskUsed >= before.DiskUsed+60<<20 && m.MemUsed >= before.MemUsed+64<<20 && m.CPUUsedPct > 40
	})
	b.run("pkill -x sh")
	b.pause()
	last, _ := latest()
	require.NotZero(t, last.MemTotal, "a paused sandbox keeps its samples")
	_, text := n.request(t, fmt.Sprintf("GET /sandboxes/%s/metrics?start=%d", b.SandboxID, last.TimestampUnix+1), "")
	require.JSONEq(t, "[]", text)
	_, text = n.request(t, "GET /sandboxes/metrics?sandbox_ids=missing,"+b.SandboxID, "")
	require.Contains(t, text, b.SandboxID)
	require.NotContains(t, text, "missing")

	n.create(t, "base")
	nodes, err := n.Nodes(t.Context())
	require.NoError(t, err)
	require.Len(t, nodes, 1)
	node := nodes[0]
	require.Equal(t, []int{1, 1, 2, 2}, []int{node.SandboxCount, node.PausedCount, int(node.CreateSuccesses), node.Metrics.AllocatedCPU})
	require.Positive(t, node.Metrics.MemoryUsedBytes)
	require.NotEmpty(t, node.Metrics.Disks)
	code, _ := n.request(t, "GET /nodes/"+node.ID, "")
	require.Equal(t, 200, code)

	require.NoError(t, n.Delete(t.Context(), b.SandboxID))
	events, err := n.Logs(t.Context(), b.SandboxID)
	require.NoError(t, err)
	var messages []string
	for _, e := range events {
		messages = append(messages, e.Message)
	}
	require.Equal(t, []string{"started", "paused", "deleted"}, messages)
	_, text = n.request(t, "GET /v2/sandboxes/"+b.SandboxID+"/logs?direction=backward&limit=1", "")
	require.Regexp(t, `^{"logs":\[{[^{]*"deleted"[^\[]*\]}`, text)
	_, text = n.request(t, "GET /sandboxes/"+b.SandboxID+"/logs?search=paused", "")
	var old api.SandboxLogsV1
	require.NoError(t, json.Unmarshal([]byte(text), &old))
	require.Len(t, old.Logs, 1)
	require.Contains(t, old.Logs[0].Line, `"level":"info"`)
}

func TestAnIdempotencyKeyMakesOneSandbox(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	create := func(body string) (int, string) {
		return n.request(t, "POST /v2/sandboxes", body, api.HeaderIdempotency, "key-1")
	}
	code, _ := create(`{"templateID":"missing"}`)
	require.Equal(t, 404, code, "a failure leaves the key free")
	code, first := create(`{"templateID":"base","timeout":3600}`)
	require.Equal(t, 201, code)

	n.process.Kill()
	n.start(t)
	code, again := create(`{"timeout": 3600, "templateID": "base"}`)
	require.Equal(t, 201, code)
	require.JSONEq(t, first, again)
	code, text := create(`{"templateID":"base"}`)
	require.Equal(t, 409, code)
	require.Contains(t, text, `"error_code":"idempotency_request_mismatch"`)
	var made []api.SandboxInfo
	for info, err := range n.List(t.Context(), client.Filter{}) {
		require.NoError(t, err)
		made = append(made, info)
		n.own(t, info.Sandbox)
	}
	require.Len(t, made, 1)
	require.Contains(t, first, made[0].SandboxID)
}
