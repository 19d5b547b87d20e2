package server

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/client"
)

func TestASandboxKeepsItsMemoryAndDisk(t *testing.T) {
	n := newNode(t, configFor(t))
	await(t, "the pools", func() bool {
		return must(n.Nodes(n.ctx))(t)[0].Capacity == api.NodeCapacity{SpareVMMs: 4, ReadySandboxes: 2}
	})
	b := n.create("base")
	path, state := "/sandboxes/"+b.SandboxID, func(b api.Sandbox) string { return n.run(b, "recall") + " " + n.run(b, "read") }
	n.run(b, "remember one")
	n.run(b, "write first")
	checkpoint := must(n.Checkpoint(n.ctx, b.SandboxID, api.NewCheckpoint{Name: "start", Flush: true}))(t)
	n.run(b, "remember two")
	n.run(b, "write second")
	n.pauseDurably(b)
	n.expect("POST "+path+"/pause", "409 .*already paused")
	n.expect("POST "+path+`/resume {"autoPause":false}`, "400 .*autoPause is true")
	require.Contains(t, n.expect("POST "+path+"/resume", "201").Get(api.HeaderTiming), "guest;dur=")
	require.Equal(t, "two second", state(b))

	for _, child := range must(n.Fork(n.ctx, b.SandboxID, api.Fork{Count: new(int64(2))}))(t) {
		require.Equal(t, "two second", state(*child.Sandbox))
		n.run(*child.Sandbox, "write mine")
	}
	snapshot := must(n.Snapshot(n.ctx, b.SandboxID, api.NewSnapshot{Name: "kept"}))(t)
	require.Equal(t, "two second", state(*must(n.ForkSnapshot(n.ctx, snapshot.SnapshotID, api.SnapshotFork{}))(t)[0].Sandbox))
	must(n.Snapshot(n.ctx, b.SandboxID, api.NewSnapshot{Name: "disk", Memory: new(false)}))(t)
	require.Equal(t, " second", state(n.create("disk")))
	n.expect("POST "+path+`/snapshots {"name":"base"}`, "409 .*no snapshot")
	n.expect("GET /snapshots?name=kept", `200 \[\{"snapshotID":"kept:default"[^{]*$`)

	must(n.Rollback(n.ctx, b.SandboxID, api.Rollback{CheckpointID: new(int64(checkpoint.CheckpointID))}))(t)
	require.Equal(t, "one first", state(b))
	require.Len(t, must(n.Lineage(n.ctx, b.SandboxID))(t), 9)
	require.Equal(t, "start", must(n.Checkpoints(n.ctx, b.SandboxID))(t)[0].Name)
	require.NoError(t, n.DeleteCheckpoint(n.ctx, b.SandboxID, checkpoint.CheckpointID))
	require.Empty(t, must(n.Checkpoints(n.ctx, b.SandboxID))(t))

	require.NoError(t, n.PauseWith(n.ctx, b.SandboxID, api.Pause{Memory: new(false), RequireHealthyGuest: true}))
	require.Equal(t, 256, must(n.Connect(n.ctx, b.SandboxID, api.Connect{MemoryMB: new(int64(256))}))(t).MemoryMB)
	require.Equal(t, " first", state(b))
	n.run(b, "write-and-delete")
	must(n.Checkpoint(n.ctx, b.SandboxID, api.NewCheckpoint{}))(t)
	require.NotEqual(t, "deleted", n.run(b, "read"), "what the guest has deleted is dropped")

	require.NoError(t, n.Delete(n.ctx, b.SandboxID))
	require.Equal(t, api.Deleted, must(n.Ending(n.ctx, b.SandboxID))(t).Reason)
}

func TestSettingsListsAndFigures(t *testing.T) {
	n := newNode(t, configFor(t))
	n.expect("GET /sandboxes", "401 .*wrong API key", api.HeaderAPIKey, "guess")
	var ids []string
	for _, team := range []string{"a b", "c", "a b"} {
		ids = append(ids, must(n.Create(n.ctx, api.NewSandbox{TemplateID: "base", Metadata: map[string]string{"team": team}}))(t).SandboxID)
	}
	var listed []string
	for info, err := range n.List(n.ctx, client.Filter{State: "running", Template: "base", Metadata: map[string]string{"team": "a b"}}) {
		listed = append(listed, must(info, err)(t).SandboxID)
	}
	require.Equal(t, []string{ids[2], ids[0]}, listed)
	next := n.expect("GET /v2/sandboxes?limit=2&order=asc", "200 .*"+ids[0]+".*"+ids[1]).Get(api.HeaderNextToken)
	n.expect("GET /v2/sandboxes?order=asc&nextToken="+next, `200 \[\{"sandboxID":"`+ids[2])

	path := "/sandboxes/" + ids[0]
	require.NoError(t, n.SetTimeout(n.ctx, ids[0], 1000))
	require.NoError(t, n.SetNetwork(n.ctx, ids[0], api.UpdateNetwork{AllowInternetAccess: new(false)}))
	for _, c := range [][2]string{
		{"POST " + path + `/refreshes {"duration":5}`, "204"},
		{"PUT " + path + `/paused-retention {"pausedRetentionSeconds":7200}`, "204"},
		{"GET " + path, `200 .*"allowInternetAccess":false.*"pausedRetentionSeconds":7200`},
		{"GET " + path + "/ending", "409 .*has not ended"},
		{"GET " + path + "/logs?search=network", `200 \{"logs":\[\{[^}]*changed its network rules`},
		{"GET /v2" + path + "/logs?direction=sideways", "400 .*direction must be forward or backward"},
		{"GET /sandboxes/metrics?sandbox_ids=gone," + ids[0], `200 .*` + ids[0] + `.*"cpuUsedPct":25`},
		{"GET /sandboxes?metadata=team%3Dc", `200 \[\{"sandboxID":"` + ids[1]},
		{"GET /v2/sandboxes?startedAfter=2999-01-01T00:00:00Z", `200 \[\]`},
		{"GET /v2/sandboxes?startedAfter=now", "400 .*startedAfter"},
		{"GET /v2/sandboxes?state=asleep", "400 .*state must be"},
		{"GET /v2/sandboxes?nextToken=x", "400 .*nextToken"},
		{`POST /sandboxes {"templateID":"missing"}`, "404 .*does not exist"},
		{`POST /sandboxes {"templateID":"base","memoryMB":129}`, "400 .*must be even"},
		{"GET /nodes", `200 .*"sandboxCount":3`},
		{"GET /nodes/other", "404"},
		{"POST /nodes/" + must(n.Nodes(n.ctx))(t)[0].ID + "/drain", "409 .*no cluster"},
		{"GET /metrics", `200 .*aenv_operation_seconds_count\{operation="create"\} 3.*aenv_sandboxes\{state="running"\} 3`},
		{"GET /", "200 .*<html"},
		{"GET /openapi.yaml", "200 .*openapi:"},
	} {
		n.expect(c[0], c[1])
	}
	require.WithinDuration(t, time.Now().Add(1000*time.Second), must(n.Get(n.ctx, ids[0]))(t).EndAt, 500*time.Second, "a refresh never shortens")
	require.Equal(t, 2, must(n.Metrics(n.ctx, ids[0]))(t)[0].CPUCount)
	require.Equal(t, "started", must(n.Logs(n.ctx, ids[0]))(t)[0].Message)
	await(t, "a survey", func() bool { return must(n.Overview(n.ctx))(t).Repository != nil })

	once := func(body, pattern string) string {
		return n.expect("POST /sandboxes "+body, pattern, api.HeaderIdempotency, "once").Get(api.HeaderAgentENVID)
	}
	once(`{ "templateID": "base" }`, "201 .*"+once(`{"templateID":"base"}`, "201"))
	once(`{"templateID":"other"}`, "409 .*idempotency_request_mismatch")
}

// testProxy works on a node and on a gateway.
func testProxy(t *testing.T, s *service) {
	b := must(s.Create(s.ctx, api.NewSandbox{
		TemplateID: "base", AutoResume: &api.AutoResume{Enabled: true}, Network: &api.Network{AllowPublicTraffic: new(false), MaskRequestHost: "inside:${PORT}"},
	}))(t)
	to := func(port string) []string {
		return []string{"Host", port + "-" + b.SandboxID + "." + b.Domain, api.HeaderTrafficToken, b.TrafficAccessToken}
	}
	require.NoError(t, s.Pause(s.ctx, b.SandboxID))
	s.expect("GET /", "403 .*private", to("80")[:2]...)
	require.Equal(t, "paused", s.info(b).State, "a stranger wakes nothing")
	s.expect("GET /", "502 .*not found", append(to("80"), api.HeaderPassive, "true")...)
	s.expect("PUT /a%2Fb?c=d body", `200 \{"host":"inside:80","url":"/a%2Fb\?c=d","key":""\}`, to("80")...)
	s.expect("GET /", "502 .*port is not open", to("81")...)
	s.expect("GET /", "403 .*belongs to the node", to("49982")...)
	s.expect("GET /", "400 .*from 1 to 65535", to("70000")...)
	s.expect("GET /proxy/x", "400 .*name a sandbox")

	conn := must(s.Dial(s.ctx, b, 80))(t)
	must(io.WriteString(conn, "GET /raw HTTP/1.1\r\nHost: unmasked\r\n\r\n"))(t)
	require.NoError(t, conn.CloseWrite())
	require.Contains(t, string(must(io.ReadAll(conn))(t)), `{"host":"unmasked","url":"/raw"`)
	conn.Close()
	_, err := s.Dial(s.ctx, b, 81)
	require.ErrorContains(t, err, "port is not open")
	_, err = s.Dial(s.ctx, api.Sandbox{SandboxID: b.SandboxID, TrafficAccessToken: b.TrafficAccessToken}, 80)
	require.ErrorContains(t, err, "needs the sandbox's X-Access-Token")

	sum := sha256.Sum256([]byte("/a:read::" + b.EnvdAccessToken))
	signed := "GET /files?signature=v1_" + url.QueryEscape(base64.RawStdEncoding.EncodeToString(sum[:]))
	require.Contains(t, s.expect(signed+"&path=/a", `200 .*"url":"/files`).Values("Content-Security-Policy"), "sandbox")
	s.expect(signed+"&path=/b", "401 .*invalid signature")

	_, err = s.Run(s.ctx, b, "panic it had enough")
	await(t, fmt.Sprint("its end after ", err), func() bool { _, err := s.Ending(s.ctx, b.SandboxID); return err == nil })
	s.expect("GET /", `502 .*The sandbox was not found: it failed \(kernel_panic\)`, to("80")...)
	require.Equal(t, "Kernel panic - not syncing: it had enough", must(s.Ending(s.ctx, b.SandboxID))(t).Console[0])
}

func TestProxy(t *testing.T) { testProxy(t, newNode(t, configFor(t))) }

func TestRestartsWithAGuestThatDoesNotAnswer(t *testing.T) {
	c := configFor(t)
	c.Sandbox.StartTimeout.Duration = time.Minute
	n := newNode(t, c)
	b, deaf := n.create("base"), n.create("base")
	n.run(b, "remember this")
	n.run(deaf, "remember deaf")
	for _, cause := range []error{ErrRestart, nil} {
		n.stop(cause)
		n.start(Run)
		require.Equal(t, "this", n.run(b, "recall"))
	}
	n.expect("POST /sandboxes/"+deaf.SandboxID+"/connect", "409 .*the guest is the cause")
}

func TestAFailedPauseLeavesItRunningAndADeadVMMItsCheckpoints(t *testing.T) {
	n := newNode(t, configFor(t))
	b := n.create("base")
	n.run(b, "remember early")
	checkpoint := must(n.Checkpoint(n.ctx, b.SandboxID, api.NewCheckpoint{}))(t)
	n.run(b, "remember uncapturable")
	require.ErrorContains(t, n.Pause(n.ctx, b.SandboxID), "cannot be captured")
	require.Equal(t, "uncapturable", n.run(b, "recall"))

	for dir, vm := range vms.vms.Range {
		if strings.Contains(dir.(string), b.SandboxID) {
			require.NoError(t, syscall.Kill(vm.(*fakeVM).PID(), syscall.SIGKILL))
			<-vm.(*fakeVM).Done()
		}
	}
	n.expect("GET /sandboxes/"+b.SandboxID, `404 .*\(vmm_died, infrastructure\)`)
	children := must(n.ForkWith(n.ctx, b.SandboxID, api.VariedFork{
		Fork: api.Fork{CheckpointID: new(int64(checkpoint.CheckpointID))}, Children: []api.Variation{{Metadata: map[string]string{"seed": "7"}}},
	}))(t)
	require.Equal(t, "early", n.run(*children[0].Sandbox, "recall"))
	require.Equal(t, "7", n.info(*children[0].Sandbox).Metadata["seed"])
}

func TestAPoolDoesNotWaitForAMachineThatHasDied(t *testing.T) {
	c := configFor(t)
	c.Sandbox.StartTimeout.Duration, c.Pool.Sandboxes = time.Hour, map[string]int{"base": 1}
	n := newNode(t, c)
	await(t, "the pool", func() bool { return must(n.Nodes(n.ctx))(t)[0].Capacity.ReadySandboxes == 1 })
	vms.doomed.Store(true)
	n.create("base")
	await(t, "the pool to give its machine up", func() bool { return strings.Contains(n.log(), "cannot keep a template's sandboxes ready") })
}
