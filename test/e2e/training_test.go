package e2e

import (
	"cmp"
	"crypto/md5"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/client"
)

const sixtyFourWorkers = `
import sys
from concurrent.futures import ThreadPoolExecutor
from e2b import Sandbox

def work(_):
    with Sandbox.create(sys.argv[1], cpu_count=1, memory_mb=128, request_timeout=600) as sandbox:
        return sandbox.files.read("/version")

print(*set(ThreadPoolExecutor(64).map(work, range(64))))`

func TestSixtyFourWorkersShareOneImportOfAnImage(t *testing.T) {
	n, reg := newNode(t, ""), registrytest.New(t)
	image := reg.Host + "/task:123"
	pushSlimImage(t, image, v1.Config{}, map[string]string{"version": "first"})
	require.Equal(t, "first\n", n.python(t, "-c", sixtyFourWorkers, image))
	require.Equal(t, []int{1, 1}, []int{strings.Count(n.logs(), "imported an image"), strings.Count(n.logs(), "first use")})
}

func TestAnImageIsATemplateAtAnySize(t *testing.T) {
	t.Parallel()
	n, reg := newNode(t, ""), registrytest.New(t)
	image := reg.Host + "/task:123"
	pushSlimImage(t, image, v1.Config{Env: []string{"A=1"}}, map[string]string{"version": "first"})
	create := func(memory int64) string {
		b := n.createWith(t, api.NewSandbox{TemplateID: image, CPUCount: new(int64(1)), MemoryMB: &memory})
		require.EqualValues(t, memory, b.MemoryMB)
		return b.run("echo $A $(cat /version) $(id -un)")
	}
	require.Equal(t, "1 first root", create(128))
	pushSlimImage(t, image, v1.Config{}, map[string]string{"version": "second"})
	for range 2 {
		require.Equal(t, "1 first root", create(192), "the tag is trusted for a while")
	}
	require.Equal(t, []int{1, 2}, []int{strings.Count(n.logs(), "imported an image"), strings.Count(n.logs(), "first use")})

	restart := func(config string) {
		n.stop(t)
		require.NoError(t, n.configure(config))
		n.start(t)
	}
	restart("[sandbox]\nimage_recheck = '0s'\n[registry]\nmirrors = ['" + reg.Host + "']\n")
	require.Equal(t, "second root", create(128))
	_, err := n.Create(t.Context(), api.NewSandbox{TemplateID: reg.Host + "/task:absent"})
	require.Equal(t, http.StatusNotFound, status(err))
	require.ErrorContains(t, err, "cannot pull image")
	reg.Inject(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusBadGateway) })
	require.Equal(t, "second root", create(128), "while its registry is down")
	_, err = n.Create(t.Context(), api.NewSandbox{TemplateID: reg.Host + "/task:new"})
	require.Equal(t, http.StatusServiceUnavailable, status(err))
	n.createWith(t, api.NewSandbox{TemplateID: image, CPUCount: new(int64(1)), MemoryMB: new(int64(128))}).snapshot("team/task:v1")
	_, err = n.Create(t.Context(), api.NewSandbox{TemplateID: "team/task:v2"})
	require.ErrorContains(t, err, `template "team/task:v2" does not exist`)
	require.NotContains(t, err.Error(), "pull", "a template's missing tag is no image")

	restart("[sandbox]\nimages = false\n")
	_, err = n.Create(t.Context(), api.NewSandbox{TemplateID: image})
	require.Equal(t, http.StatusNotFound, status(err))
}

func TestCommandsOutliveTheServerAndNameALackOfMemory(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	b := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, CPUCount: new(int64(1)), MemoryMB: new(int64(128))})
	p, err := b.daemon().Start(t.Context(), guest.Command{Script: "echo before; until [ -e go ]; do sleep 0.2; done; echo after >&2; exit 5"})
	require.NoError(t, err)
	n.process.Kill()
	n.start(t)
	b.run("touch go")
	p.Close()
	p, err = b.daemon().Attach(t.Context(), p.PID)
	require.NoError(t, err)
	var stdout, stderr strings.Builder
	exit, err := p.Wait(&stdout, &stderr)
	require.NoError(t, err)
	require.Equal(t, []any{"before\n", "after\n", 5}, []any{stdout.String(), stderr.String(), exit.Code})

	const outOfMemory = "the guest ran out of memory"
	for _, c := range []struct {
		script string
		want   guest.Exit
	}{
		{"exec tail /dev/zero", guest.Exit{Code: -1, Signal: syscall.SIGKILL, Cause: outOfMemory}},
		{"tail /dev/zero; exit", guest.Exit{Code: 137, Cause: outOfMemory}},
		{"exit 137", guest.Exit{Code: 137}},
	} {
		p, err := b.daemon().Start(t.Context(), guest.Command{Script: c.script})
		require.NoError(t, err)
		exit, err := p.Wait(nil, nil)
		require.NoError(t, err)
		require.Equal(t, c.want, exit, c.script)
	}
	await(t, "an event", func() bool {
		return strings.Contains(b.warnings(), "ran out of memory, and killed a command map[command:tail")
	})
}

func TestGradingFromOutside(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	b := n.create(t, "base")
	b.run(`mkdir -p work/many; cd work; echo fail >result; echo x >gone; touch -d 2020-01-01 result`)
	before := b.snapshot("")
	sum := b.run(`cd work; echo pass >result; touch -d 2020-01-01 result; rm gone; ln -s /etc/hostname link
		for i in {1000..2100}; do : >many/$i; done; head -c 3M /dev/urandom >data; md5sum <data`)
	after := b.snapshot("")

	var kinds []string
	for page, err := range n.Diff(t.Context(), before, after, client.Scope{}, true) {
		require.NoError(t, err)
		require.True(t, page.Flushed)
		for _, c := range page.Changes {
			if kinds = append(kinds, c.Kind+" "+strings.TrimPrefix(c.Path, "/home/user/work/")); c.Kind == "modified" {
				require.Contains(t, c.Patch, "-fail\n+pass\n")
			}
		}
	}
	require.Len(t, kinds, 1101+4, "in two pages")
	require.Equal(t, []string{"added data", "deleted gone", "added link", "added many/1000"}, kinds[:4])
	require.Equal(t, "modified result", kinds[len(kinds)-1], "though its size and time are the same")

	read := func(snapshot, path string) (text string, flushed bool, err error) {
		var data strings.Builder
		flushed, err = n.ReadFile(t.Context(), snapshot, client.Scope{Path: "/home/user/work/" + path}, &data)
		return data.String(), flushed, err
	}
	data, flushed, err := read(after, "data")
	require.NoError(t, err)
	require.True(t, flushed)
	require.Equal(t, sum, fmt.Sprintf("%x  -", md5.Sum([]byte(data))))
	data, _, _ = read(after, "link")
	require.Equal(t, "sandbox\n", data, "a link leads into the snapshot, and never to the host")
	for path, code := range map[string]int{"gone": http.StatusNotFound, "many": http.StatusBadRequest} {
		_, _, err = read(after, path)
		require.Equal(t, code, status(err), path)
	}
	require.Equal(t, "pass\n", n.aenvRepo(t, "cat", after, "/home/user/work/result"))

	// What a guest has synced is in its journal alone.
	b.run(`cd work; mkdir late; echo synced >late/file; sync late/file`)
	unflushed := b.checkpoint().SnapshotID
	data, flushed, err = read(unflushed, "late/file")
	require.NoError(t, err)
	require.Equal(t, []any{"synced\n", false}, []any{data, flushed})

	b.run(`sudo dd if=/dev/zero of=/dev/vda bs=4k count=1 oflag=direct status=none`)
	_, _, err = read(b.checkpoint().SnapshotID, "result")
	require.Equal(t, http.StatusUnprocessableEntity, status(err))
}

func TestAReaderIsToldOfAGuestThatDidNotFlush(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[sandbox]\nguest_timeout = '1s'\n")
	b := n.create(t, "base")
	b.run(unplug)
	var snapshot api.Snapshot
	await(t, "a guest that does not answer", func() bool {
		var err error
		snapshot, err = n.Snapshot(t.Context(), b.SandboxID, api.NewSnapshot{Name: "deaf"})
		require.NoError(t, err)
		return !snapshot.Flushed
	})
	for page, err := range n.Files(t.Context(), snapshot.SnapshotID, client.Scope{Shallow: true}) {
		require.NoError(t, err)
		require.False(t, page.Flushed)
	}
	require.Contains(t, n.aenvRepo(t, "ls-files", "deaf", "/home"), "warning: the guest of deaf had not flushed")
}

func TestTheOperatorsPageInABrowser(t *testing.T) {
	t.Parallel()
	needGuests(t)
	browser, err := exec.LookPath(cmp.Or(os.Getenv("AENV_TEST_CHROMIUM"), "chromium"))
	if err != nil {
		t.Skip("SKIPPED: this needs chromium on PATH or in AENV_TEST_CHROMIUM; `make test` installs Debian's")
	}
	siblingNode(t, "").typescript(t, "page.test.ts", "CHROMIUM="+browser)
}

func TestMetricsAndLogsCarryThePagesFacts(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "log_format = 'json'\n")
	b := n.create(t, "base")
	b.pause()
	b.awaitDurable()
	require.NoError(t, n.Delete(t.Context(), n.create(t, "base").SandboxID))
	var o api.Overview
	await(t, "the repository's figures", func() bool {
		var err error
		o, err = n.Overview(t.Context())
		require.NoError(t, err)
		return o.Repository != nil
	})
	require.Greater(t, o.Repository.DataBytes, o.Repository.StoredBytes-o.Repository.UnneededBytes)
	require.Positive(t, o.Storage.MemoryHits)

	for _, path := range []string{"/metrics", "/overview", "/lineage"} {
		code, _ := n.request(t, "GET "+path, "", api.HeaderAPIKey, "", "Authorization", "Bearer wrong")
		require.Equal(t, http.StatusUnauthorized, code)
	}
	_, metrics := n.request(t, "GET /metrics", "", api.HeaderAPIKey, "", "Authorization", "Bearer "+n.process.APIKey())
	for _, line := range []string{
		`aenv_sandboxes{state="paused"} 1`, `aenv_endings_total{infrastructure="false",reason="deleted"} 1`,
		`aenv_operation_seconds_bucket{operation="create",le="300"} 2`, `aenv_operation_seconds_count{operation="pause"} 1`,
		fmt.Sprint("aenv_repository_names ", o.Repository.Names), `aenv_cache_reads_total{from="memory"} `,
	} {
		require.Contains(t, metrics, line)
	}

	logged := map[string]uint64{}
	for line := range strings.Lines(n.logs()) {
		var entry struct {
			Msg, Operation string
			DataBytes      uint64
		}
		require.NoError(t, json.Unmarshal([]byte(line), &entry), line)
		logged[entry.Operation]++
		logged[entry.Msg] += entry.DataBytes
	}
	for _, l := range o.Latencies {
		require.Equal(t, l.Count, logged[l.Operation], l.Operation)
	}
	require.EqualValues(t, o.Repository.DataBytes, logged["measured the repository"])
}

func TestExampleGroupOfRollouts(t *testing.T) {
	t.Parallel()
	out := sharedNode(t).python(t, "../../examples/rollouts/rollouts.py")
	for _, line := range []string{
		"before any patch: reward 0.50", "inclusive   reward 0.75", "cheating    reward 0.50", "recovering  reward 1.00", "recovering takes a step back",
		"The winner is recovering", "+++ b/intervals.py", "+        if merged and start <= merged[-1][1]:", "max(end, merged[-1][1])",
	} {
		require.Contains(t, out, line)
	}
	require.Equal(t, []int{1, 1}, []int{strings.Count(out, "reward 1.00"), strings.Count(out, "a step back")})
	t.Log(out)
}
