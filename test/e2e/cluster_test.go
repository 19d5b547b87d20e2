package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/internal/cluster"
	"aenv/server/api"
	"aenv/server/client"
)

var quietLog = slog.New(slog.DiscardHandler)

// The steps share three nodes, and each leaves them all running.
var clusterSteps = []struct {
	name string
	run  func(*testing.T, *fleet)
}{
	{"SDK", stepSDK}, {"Lists", stepLists}, {"Strangers", stepStrangers}, {"Writes", stepWrites}, {"Fork", stepFork}, {"Drain", stepDrain},
	{"Gateway", stepGateway}, {"Outage", stepOutage}, {"CutOff", stepCutOff}, {"Crash", stepCrash}, {"Stop", stepStop}, {"CrashInResume", stepCrashInResume},
	{"Checkpoints", stepCheckpoints},
}

func testCluster(t *testing.T, f *fleet) {
	f.addNodes(3, "")
	for _, step := range clusterSteps {
		if !t.Run(step.name, func(t *testing.T) { step.run(t, f) }) {
			return
		}
	}
	// Every sandbox has been deleted, so no node may have left a name of one behind. A fork's seed expires.
	await(t, "the removal of all sandboxes' names", func() bool {
		names := f.aenvRepo(t, "ls")
		return strings.Count(names, "checkpoints/") == strings.Count(names, "checkpoints/seeds/") && !strings.Contains(names, "sandboxes/")
	})
}

func TestClusterOnS3(t *testing.T) { testCluster(t, newFleet(t, true, 1, nil)) }

func TestClusterOnADirectory(t *testing.T) { testCluster(t, newFleet(t, false, 3, nil)) }

func stepSDK(t *testing.T, f *fleet) {
	areas := []string{"sandbox", "commands", "files", "streams", "training", "template"}
	if testing.Short() {
		areas = areas[:1]
	} else {
		f.typescript(t, "sandbox.test.ts")
		f.typescript(t, "daemon.test.ts")
	}
	for _, area := range areas {
		require.Regexp(t, `\d+ passed in`, f.python(t, pytestArgs("test_"+area+".py")...))
	}
}

func stepLists(t *testing.T, f *fleet) {
	var want []string
	for _, at := range []int{0, 1, 1, 2, 0} {
		sandbox, err := f.members[at].Create(t.Context(), api.NewSandbox{TemplateID: "base", Timeout: anHour, Metadata: map[string]string{"step": "lists"}})
		require.NoError(t, err)
		want = append(want, f.own(t, sandbox).SandboxID)
	}
	for _, order := range []string{"asc", "desc"} {
		for _, limit := range []int{1, 2, 5} {
			var got []string
			for token, pages := "", 0; pages == 0 || token != ""; pages++ {
				require.Less(t, pages*limit, len(want), "an empty page follows")
				req, err := http.NewRequestWithContext(t.Context(), http.MethodGet,
					fmt.Sprintf("%s/v2/sandboxes?metadata=step%%3Dlists&order=%s&limit=%d&nextToken=%s", f.process.URL(), order, limit, token), nil)
				require.NoError(t, err)
				req.Header.Set(api.HeaderAPIKey, f.process.APIKey())
				resp, err := http.DefaultClient.Do(req)
				require.NoError(t, err)
				var page []api.SandboxInfo
				require.NoError(t, cmp.Or(json.NewDecoder(resp.Body).Decode(&page), resp.Body.Close()))
				require.LessOrEqual(t, len(page), limit)
				for _, info := range page {
					got = append(got, info.SandboxID)
				}
				token = resp.Header.Get(api.HeaderNextToken)
			}
			require.Equal(t, want, got)
		}
		slices.Reverse(want)
	}
	overview, err := f.Overview(t.Context())
	require.NoError(t, err)
	require.GreaterOrEqual(t, overview.Sandboxes.Running, len(want))
}

func stepStrangers(t *testing.T, f *fleet) {
	code, _ := f.request(t, "GET /nodes", "", api.HeaderAPIKey, f.secret.APIKey)
	require.Equal(t, http.StatusUnauthorized, code)
	code, _ = f.request(t, "POST "+cluster.SpawnPath, "{}")
	require.Equal(t, http.StatusNotImplemented, code)

	conn, err := net.Dial("tcp", f.checker.target)
	require.NoError(t, err)
	defer conn.Close()
	fmt.Fprintf(conn, "POST x:http://h%s HTTP/1.0\r\nX-API-Key: %s\r\n\r\n", cluster.SpawnPath, f.process.APIKey())
	answer, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Contains(t, string(answer), "not a path")

	other, err := cluster.NewSecret(strings.Repeat("x", 32))
	require.NoError(t, err)
	_, err = (&cluster.Caller{Transport: other.Transport()}).Call(t.Context(), http.MethodGet, f.ip(1)+":9090", "/", nil, nil)
	require.ErrorContains(t, err, "another cluster token")
	transport := f.secret.Transport()
	transport.TLSClientConfig.Certificates = other.TLS().Certificates
	for _, address := range []string{f.members[0].ip + ":9000", f.ip(1) + ":9090", f.ip(1) + ":9091"} {
		_, err := (&cluster.Caller{Transport: transport, APIKey: f.secret.APIKey}).Call(t.Context(), http.MethodGet, address, "/health", nil, nil)
		require.ErrorContains(t, err, "does not answer", address)
		require.NotContains(t, err.Error(), "connection refused")
	}
}

// stepWrites counts what one sandbox's life writes to etcd.
func stepWrites(t *testing.T, f *fleet) {
	writes := func(b *box) int64 {
		n, err := f.store.Writes(t.Context(), b.SandboxID)
		require.NoError(t, err)
		return n
	}
	b := f.create(t, "base")
	b.run("true")
	require.Zero(t, writes(b))
	b.pause()
	b.awaitDurable()
	require.EqualValues(t, 1, writes(b))
	claim, err := f.store.Claim(t.Context(), b.SandboxID)
	require.NoError(t, err)
	t.Logf("its record has %d bytes", len(claim.Offer.Record))
	b.resume()
	require.EqualValues(t, 3, writes(b))
	require.NoError(t, f.Delete(t.Context(), b.SandboxID))
	await(t, "the end of its claim", func() bool { return writes(b) == 0 })

	var first string
	for range 2 {
		code, text := f.request(t, "POST /v2/sandboxes", `{"templateID":"base"}`, api.HeaderIdempotency, "once")
		require.Equal(t, http.StatusCreated, code, text)
		require.NoError(t, json.Unmarshal([]byte(text), &b.Sandbox))
		f.own(t, b.Sandbox)
		first = cmp.Or(first, b.SandboxID)
		require.Equal(t, first, b.SandboxID)
	}
}

func stepFork(t *testing.T, f *fleet) {
	b, nodes := f.counting(t, f.members[0]), map[string]bool{}
	for _, child := range b.fork(5) {
		require.Equal(t, "2", child.run(count))
		nodes[child.info().NodeID] = true
	}
	require.Greater(t, len(nodes), 1)
	tree, err := f.Lineage(t.Context(), b.SandboxID)
	require.NoError(t, err)
	require.Len(t, slices.DeleteFunc(tree, func(n api.LineageNode) bool { return n.Parent != b.SandboxID }), 5)
}

func stepDrain(t *testing.T, f *fleet) {
	m := f.members[0]
	running, paused := f.counting(t, m), f.counting(t, m)
	checkpoint, err := f.Checkpoint(t.Context(), running.SandboxID, api.NewCheckpoint{})
	require.NoError(t, err)
	require.Equal(t, "2", running.run(count))
	paused.pause()

	cli := &cliUser{t, f.node, t.TempDir(), f.process.Env}
	require.Contains(t, cli.ok("node", "drain", m.ip, "-o", "table"), "Moved 2 sandboxes")
	require.Regexp(t, m.id+`.* draining`, cli.ok("node", "ls", "-o", "table"))
	require.NotContains(t, m.machines(), running.SandboxID)
	require.Equal(t, []string{"running", "paused"}, []string{running.info().State, paused.info().State})
	require.Equal(t, "3", running.run(count))
	paused.resume()
	require.Equal(t, "2", paused.run(count))
	for _, b := range []*box{running, paused, f.create(t, "base")} {
		require.NotEqual(t, m.id, b.info().NodeID)
		require.Nil(t, b.info().Recovery)
	}
	_, err = f.Rollback(t.Context(), running.SandboxID, api.Rollback{CheckpointID: new(int64(checkpoint.CheckpointID))})
	require.NoError(t, err)
	require.Equal(t, "2", running.run(count))
	cli.ok("node", "undrain", m.id[:8])
	f.awaitBack(m)
}

func stepGateway(t *testing.T, f *fleet) {
	b, replica := f.counting(t, f.members[1]), f.newGateway()
	f.process.Kill()
	require.Equal(t, "2", (&box{b.Sandbox, t, replica}).run(count))
	f.start(t)
	require.Equal(t, "3", b.run(count))
}

// stepOutage takes all schedulers away with their etcd. AENV_TEST_OUTAGE=5m makes that so long.
func stepOutage(t *testing.T, f *fleet) {
	outage, err := time.ParseDuration(cmp.Or(os.Getenv("AENV_TEST_OUTAGE"), (lease * 3 / 2).String()))
	require.NoError(t, err)
	fresh, resumed, paused := f.counting(t, f.members[0]), f.counting(t, f.members[1]), f.counting(t, f.members[2])
	for _, b := range []*box{resumed, paused} {
		b.pause()
		b.awaitDurable()
	}
	resumed.resume()
	if len(f.schedulers) > 1 {
		f.schedulers[0].kill()
		await(t, "the other replicas", func() bool {
			_, err := f.Connect(t.Context(), paused.SandboxID, api.Connect{Timeout: anHour})
			return err == nil
		})
		paused.pause()
		paused.awaitDurable()
	}
	for _, s := range f.schedulers {
		s.kill()
	}
	for n, end := 2, time.Now().Add(outage); time.Now().Before(end); n++ {
		require.Equal(t, fmt.Sprint(n), fresh.run(count))
		require.Equal(t, fmt.Sprint(n), resumed.run(count))
		time.Sleep(time.Second)
	}
	require.Equal(t, "new", f.create(t, "base").run("echo new"))
	_, err = f.Connect(t.Context(), paused.SandboxID, api.Connect{})
	require.Equal(t, http.StatusServiceUnavailable, status(err), err)

	for _, s := range f.schedulers {
		s.start(t)
	}
	await(t, "etcd", func() bool {
		_, err := f.Connect(t.Context(), paused.SandboxID, api.Connect{Timeout: anHour})
		return err == nil
	})
	require.Equal(t, "2", paused.run(count))
	require.Equal(t, fresh.run(count), resumed.run(count))
	for _, m := range f.members {
		f.awaitBack(m)
	}
}

// strand returns two sandboxes of a node: one that has never been durable, and one that is.
func (f *fleet) strand(t *testing.T, m *member) (running, paused *box) {
	running, paused = f.counting(t, m), f.counting(t, m)
	paused.pause()
	paused.awaitDurable()
	f.awaitOffer(paused)
	return running, paused
}

func stepCutOff(t *testing.T, f *fleet) {
	m := f.members[1]
	running, paused := f.strand(t, m)
	f.plug(m, false)
	paused.resume()
	require.Equal(t, "2", paused.run(count))
	require.NotEqual(t, m.id, paused.info().NodeID)

	// A client on its side of the cut cannot start it a second time.
	near := client.New(m.process.URL(), m.process.APIKey(), client.WithTransport(dialingIn(m.ns)))
	_, err := near.Connect(t.Context(), paused.SandboxID, api.Connect{})
	require.Equal(t, http.StatusServiceUnavailable, status(err), err)
	f.awaitGone(m)
	result, err := near.Run(t.Context(), running.Sandbox, count)
	require.NoError(t, err)
	require.Equal(t, "2\n", result.Stdout)

	f.plug(m, true)
	f.awaitBack(m)
	require.Equal(t, "3", running.run(count))
	await(t, "the node to give it up", func() bool {
		_, err := near.Get(t.Context(), paused.SandboxID)
		return err != nil
	})
	require.Equal(t, "3", paused.run(count))
	paused.pause()
	paused.awaitDurable() // and its old node has not removed what it needs
	paused.resume()
	require.Equal(t, "4", paused.run(count))
}

func stepCrash(t *testing.T, f *fleet) {
	m := f.members[2]
	running, paused := f.strand(t, m)
	m.crash(t)
	await(t, "a scheduler to move it", func() bool { return f.view.Owner(paused.SandboxID).Node != m.id })
	require.Equal(t, "paused", paused.info().State)
	paused.resume()
	require.Equal(t, "2", paused.run(count))
	require.NoError(t, f.Delete(t.Context(), paused.SandboxID))

	var ending api.Ending
	await(t, "an ending", func() bool { ending, _ = f.Ending(t.Context(), running.SandboxID); return ending.Reason != "" })
	require.Equal(t, api.NodeLost, ending.Reason)
	require.True(t, ending.Infrastructure)

	f.run(m)
	_, err := m.Get(t.Context(), paused.SandboxID)
	require.Equal(t, http.StatusNotFound, status(err), err)
}

// stepStop ends a node in order, with no drain.
func stepStop(t *testing.T, f *fleet) {
	m := f.members[1]
	b := f.counting(t, m)
	m.stop(t)
	require.Equal(t, "2", b.run(count))
	require.Nil(t, b.info().Recovery)
	f.run(m)
	require.Equal(t, "3", b.run(count))
}

func stepCrashInResume(t *testing.T, f *fleet) {
	m := f.members[2]
	_, b := f.strand(t, m)
	var blockServer int
	for pid, text := range m.processes() {
		if strings.Contains(text, "block-server") {
			blockServer, _ = strconv.Atoi(pid)
		}
	}
	require.NotZero(t, blockServer)
	require.NoError(t, syscall.Kill(blockServer, syscall.SIGSTOP)) // which holds the resume up
	go func() { _, _ = m.Connect(t.Context(), b.SandboxID, api.Connect{}) }()
	await(t, "the resume to begin", func() bool { offer := f.view.Owner(b.SandboxID).Offer; return offer == nil || offer.Running })
	m.crash(t)
	f.awaitGone(m)
	require.NotNil(t, f.view.Owner(b.SandboxID).Offer)
	await(t, "a scheduler to move it", func() bool { return f.view.Owner(b.SandboxID).Node != m.id })
	b.resume()
	require.Equal(t, "2", b.run(count))
	f.run(m)
}

func stepCheckpoints(t *testing.T, f *fleet) {
	m := f.members[0]
	m.stop(t)
	require.NoError(t, m.configure(memberConfig(`checkpoint_interval = "1s"`)))
	f.run(m)
	for _, loss := range []struct {
		name         string
		lose, regain func()
	}{
		{"cut off", func() { f.plug(m, false) }, func() { f.plug(m, true); f.awaitBack(m) }},
		{"its server killed", func() { m.process.Kill() }, func() { f.run(m) }},
	} {
		b := f.counting(t, m)
		since := time.Now()
		await(t, "a checkpoint", func() bool {
			var record struct{ Saved struct{ Time time.Time } }
			claim, err := f.store.Claim(t.Context(), b.SandboxID)
			return err == nil && claim != nil && claim.Offer != nil && json.Unmarshal(claim.Offer.Record, &record) == nil && record.Saved.Time.After(since)
		})
		loss.lose()
		await(t, "a scheduler to move it", func() bool { return f.view.Owner(b.SandboxID).Node != m.id })
		require.Equal(t, "2", b.run(count), loss.name)
		old := m.machines()[b.SandboxID]
		require.NotEmpty(t, old)
		require.False(t, runs(old), loss.name)
		info := b.info()
		require.Equal(t, []any{"running", 1, m.id}, []any{info.State, info.Epoch, info.Recovery.LostNode})
		require.True(t, info.Recovery.SavedAt.After(since))

		loss.regain()
		await(t, "the end of the old machine", func() bool { return m.machines()[b.SandboxID] == "" })
		require.Equal(t, "3", b.run(count), loss.name)
	}
}
