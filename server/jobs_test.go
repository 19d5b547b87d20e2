package server

import (
	"cmp"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/client"
)

func all[T any](t *testing.T, items iter.Seq2[T, error]) (list []T) {
	for item, err := range items {
		list = append(list, must(item, err)(t))
	}
	return list
}

func TestAJob(t *testing.T) { testJob(t, newNode(t, configFor(t))) }

// testJob leaves no sandbox.
func testJob(t *testing.T, s *service) {
	job := map[string]string{"job": "a&b=c %41"}
	start := func(job, task string) api.Sandbox {
		return must(s.Create(s.ctx, api.NewSandbox{TemplateID: "base", Metadata: map[string]string{"job": job, "task": task}}))(t)
	}
	var ids []string
	var writer api.Sandbox
	for _, task := range []string{"x", "x", "x", "x", "y"} {
		writer = start(job["job"], task)
		ids = append(ids, writer.SandboxID)
	}
	stranger := start("other", "y")

	t.Log("what a sandbox takes and stores")
	s.run(writer, "write something")
	weighed := must(s.Weigh(s.ctx, writer.SandboxID))(t)
	require.Positive(t, min(weighed.Host.MemoryBytes, weighed.Host.DiskBytes, weighed.Usage.PeakMemoryBytes))
	require.Zero(t, weighed.Usage.StoredBytes)
	require.Nil(t, s.info(writer).Usage)
	snapshot := must(s.SnapshotWith(s.ctx, writer.SandboxID, api.NewSnapshotWith{Metadata: map[string]string{"task": "z"}}))(t)
	require.Equal(t, map[string]string{"job": job["job"], "task": "z"}, snapshot.Metadata)
	require.WithinDuration(t, time.Now(), snapshot.CreatedAt, time.Hour)
	require.Positive(t, snapshot.SizeBytes)
	require.Equal(t, []api.Snapshot{snapshot}, all(t, s.SnapshotsWith(s.ctx, "", "", job)))
	kept := must(s.Snapshot(s.ctx, stranger.SandboxID, api.NewSnapshot{}))(t)
	s.expect("POST /sandboxes/"+writer.SandboxID+`/snapshots {"metadata":{"a":"`+strings.Repeat("a", 65<<10)+`"}}`, "400 .*metadata may take 65536 bytes")

	t.Log("a filter that could match more than was meant")
	for _, route := range []string{"DELETE /sandboxes", "POST /sandboxes/pause", "DELETE /snapshots", "DELETE /endings"} {
		s.expect(route, "400 .*an empty filter")
		s.expect(route+"?metadata=%26", "400 .*an empty filter")
		s.expect(route+"?metadata=task%3Dx&state=paused", "400 .*state would have no effect")
		s.expect(route+"?metadata=task%3Dx&dryRun=true", `400 .*does not know \?dryRun`)
		s.expect(route+"?metadata=task%3Dnone", `200 \{"done":\[\],"failed":\[\]\}`)
	}
	s.expect("POST /sandboxes/pause?metadata=task%3Dx {", "400 .*not valid JSON")
	s.expect("GET /endings?reason=tired", "400 .*reason must be deleted or")

	t.Log("pauses do not count as running")
	require.ElementsMatch(t, ids, must(s.PauseAll(s.ctx, job, api.Pause{}))(t).Done)
	require.Empty(t, must(s.PauseAll(s.ctx, job, api.Pause{}))(t).Done)
	await(t, "a commit", func() bool { return s.info(writer).Durability == api.Durable })
	paused := must(s.Weigh(s.ctx, writer.SandboxID))(t)
	require.Zero(t, *paused.Host)
	require.Greater(t, paused.Usage.RunningSeconds, weighed.Usage.RunningSeconds)
	require.Greater(t, paused.Usage.StoredBytes, snapshot.SizeBytes)
	require.ElementsMatch(t, ids, must(s.DeleteAll(s.ctx, job))(t).Done)
	require.Equal(t, *paused.Usage, must(s.Ending(s.ctx, writer.SandboxID))(t).Usage)
	require.Equal(t, "running", s.info(stranger).State)

	t.Log("endings come in pages, and add up")
	endings := all(t, s.Endings(s.ctx, client.EndingFilter{Metadata: job}))
	require.Len(t, endings, len(ids))
	require.True(t, slices.IsSortedFunc(endings, func(a, b api.Ending) int { return b.EndedAt.Compare(a.EndedAt) }))
	token := ""
	for _, e := range endings {
		token = s.expect("GET /endings?limit=1&nextToken="+token, `200 \[\{"sandboxID":"`+e.SandboxID).Get(api.HeaderNextToken)
	}
	require.Len(t, all(t, s.Endings(s.ctx, client.EndingFilter{EndedAfter: endings[1].EndedAt, Reason: api.Deleted})), 2)
	require.Empty(t, all(t, s.Endings(s.ctx, client.EndingFilter{Metadata: job, Infrastructure: new(true)})))
	byTask := must(s.Usage(s.ctx, job, "task"))(t).Groups
	require.Equal(t, []any{2, "x", 4, api.UsageGroup{Value: "y", Sandboxes: 1, Ended: 1, Usage: *paused.Usage}}, []any{len(byTask), byTask[0].Value, byTask[0].Ended, byTask[1]})
	both := must(s.Usage(s.ctx, map[string]string{"task": "y"}, ""))(t).Groups[0]
	require.Equal(t, []int{2, 1}, []int{both.Sandboxes, both.Ended})

	must(s.AssignTags(s.ctx, api.NewTags{Target: snapshot.SnapshotID, Name: "best", Tags: []string{"v1"}}))(t)
	require.Equal(t, []string{snapshot.SnapshotID}, must(s.DeleteSnapshots(s.ctx, job))(t).Done)
	require.NoError(t, s.DeleteTemplate(s.ctx, "best:v1"), "a tag outlasts the job")
	require.Equal(t, []api.Snapshot{kept}, all(t, s.Snapshots(s.ctx, "", "")))
	require.ElementsMatch(t, ids, must(s.DeleteEndings(s.ctx, job))(t).Done)
	require.Empty(t, must(s.Usage(s.ctx, job, ""))(t).Groups)
	require.NoError(t, s.Delete(s.ctx, stranger.SandboxID))
	s.expect("GET /history", `200 \[\{"time":.*"memoryUsedBytes":[1-9]`)
	s.expect("GET /builds", `200 \[\]`)
}

func TestUsageOutlastsARestartAndSaysWhatItLacks(t *testing.T) {
	c := configFor(t)
	c.Sandbox.KeptEndings = 2
	n := newNode(t, c)
	b := n.create("base")
	n.pauseDurably(b)
	before := must(n.Weigh(n.ctx, b.SandboxID))(t).Usage
	n.stop(nil)
	n.start(Run)
	require.Equal(t, before, must(n.Weigh(n.ctx, b.SandboxID))(t).Usage)
	require.Zero(t, must(n.Usage(n.ctx, nil, ""))(t).DroppedBefore)
	for range 3 {
		b = must(n.Create(n.ctx, api.NewSandbox{TemplateID: "base", Metadata: map[string]string{"after": b.SandboxID}}))(t)
		require.NoError(t, n.Delete(n.ctx, b.SandboxID))
	}
	require.Len(t, must(n.DeleteEndings(n.ctx, must(n.Ending(n.ctx, b.SandboxID))(t).Metadata))(t).Done, 1)
	report := must(n.Usage(n.ctx, nil, ""))(t)
	require.Equal(t, []any{2, false}, []any{report.Groups[0].Sandboxes, report.DroppedBefore.IsZero()})
}

func TestAGuestCannotFloodItsEvents(t *testing.T) {
	n := newNode(t, configFor(t))
	b := n.create("base")
	n.run(b, "kill-for-memory 150")
	for range 2 {
		events := must(n.Logs(n.ctx, b.SandboxID))(t)
		require.Len(t, events, 1+100)
		require.Equal(t, map[string]string{"command": "[2J", "pid": "0", "memoryBytes": "2048"}, events[1].Fields)
	}
}

func TestTheMetadataMayNameAnImage(t *testing.T) {
	n, image := withImage(t, nil)
	for metadata, want := range map[string]string{
		`"aenv.image":"IMAGE","job":"1"`:         "IMAGE",
		`"image":"IMAGE","size":"md"`:            "IMAGE", // as slime sends it
		`"swe/image":"IMAGE","swe/size":"md"`:    "IMAGE",
		`"image":"IMAGE"`:                        "base",
		`"image":"IMAGE","size":"md","job":"1"`:  "base",
		`"my-image":"IMAGE","my-size":"a label"`: "base",
	} {
		n.expect(strings.ReplaceAll(`POST /v2/sandboxes {"templateID":"base","metadata":{`+metadata+`}}`, "IMAGE", image), `201 .*"alias":"`+strings.ReplaceAll(want, "IMAGE", image))
	}
	n.expect(`POST /v2/sandboxes {"templateID":"other","metadata":{"aenv.image":"a"}}`, "400 .*goes with no other templateID")
	n.expect(`POST /v2/sandboxes {"templateID":"base","metadata":{"image":"`+image+`-absent","size":"md"}}`, "404")
}

// With AENV_WARM_IMAGES=1000 it is a benchmark, whose figures decide nothing. The images are the tags of one name.
func TestWarmingManyImages(t *testing.T) {
	bin := os.Getenv("AENV_TEST_BIN")
	if bin == "" {
		t.Skip("SKIPPED: it needs the CLI in AENV_TEST_BIN, which `make test` sets")
	}
	count := must(strconv.Atoi(cmp.Or(os.Getenv("AENV_WARM_IMAGES"), "5")))(t)
	n, first := withImage(t, nil)
	var images []string
	for i := range count {
		images = append(images, fmt.Sprint(first, "-", i))
		pushImage(t, images[i], map[string]string{"task": images[i]})
	}
	warm := exec.CommandContext(n.ctx, filepath.Join(bin, "aenv"), "warm", "--file", "-", "--url", n.endpoint.APIURL, "--api-key", n.endpoint.APIKey)
	warm.Stdin, warm.Env = strings.NewReader(strings.Join(images, "\n")), []string{"HOME=" + t.TempDir()}
	began := time.Now()
	out, err := warm.CombinedOutput()
	require.NoError(t, err, "%s", out)
	node := must(must(procfs.Self())(t).NewStatus())(t)
	t.Logf("%d images: %v each; peak memory of the node and the registry: %d MiB", count, time.Since(began)/time.Duration(count), node.VmHWM>>20)
	require.NotRegexp(t, "import|boot", n.expect(`POST /sandboxes {"templateID":"`+images[count-1]+`"}`, "201").Get(api.HeaderTiming))
}
