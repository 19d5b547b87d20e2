package e2e

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"aenv/server/api"
)

func status(err error) int {
	if failure, ok := errors.AsType[*api.Error](err); ok {
		return failure.Code
	}
	return 0
}

func (b *box) gone() bool {
	_, err := b.node.Get(b.t.Context(), b.SandboxID)
	return status(err) == http.StatusNotFound
}

func (b *box) expireNow() {
	b.t.Helper()
	require.NoError(b.t, b.node.SetTimeout(b.t.Context(), b.SandboxID, 0))
}

// vmms returns the IDs of the sandbox's VMM processes.
func (b *box) vmms() (pids []int) {
	for pid, command := range b.node.processes() {
		if strings.Contains(command, b.SandboxID) {
			id, err := strconv.Atoi(pid)
			require.NoError(b.t, err)
			pids = append(pids, id)
		}
	}
	return pids
}

// awaitEmpty waits until the node holds nothing of any sandbox.
func (n *node) awaitEmpty(t *testing.T) {
	t.Helper()
	await(t, "the node to free everything", func() bool {
		runs, _ := os.ReadDir(n.path("run", "vms"))
		return len(runs) == 0 && treeBytes(n.path("staging")) < 4096 && len(n.processes()) == 1 && n.countRecords(t) == 0
	})
}

// countRecords reads a copy of the node's database, and gives -1 if that was torn.
func (n *node) countRecords(t *testing.T) (count int) {
	t.Helper()
	dir := t.TempDir()
	defer os.RemoveAll(dir)
	require.NoError(t, exec.Command("cp", n.path("records.db"), n.path("records.db-wal"), dir).Run())
	db, err := sql.Open("sqlite", filepath.Join(dir, "records.db"))
	require.NoError(t, err)
	defer db.Close()
	if db.QueryRow("SELECT count(*) FROM sandboxes").Scan(&count) != nil {
		return -1
	}
	return count
}

// freezeRecords has every write to the node's database fail, or succeed again.
func (n *node) freezeRecords(t *testing.T, frozen bool) {
	t.Helper()
	if out, err := exec.Command("chattr", map[bool]string{true: "+i", false: "-i"}[frozen], n.path("records.db-wal")).CombinedOutput(); err != nil {
		t.Skipf("SKIPPED: this file system has no immutable files: %s", out)
	}
}

func TestExpiryByDefault(t *testing.T) {
	t.Parallel()
	n := sharedNode(t)
	unsaid := n.create(t, "base")
	unsaid.startCounter()
	unsaid.expireNow()
	await(t, "a pause on expiry", func() bool { return unsaid.info().State == "paused" })
	require.WithinDuration(t, time.Now().Add(7*24*time.Hour), *unsaid.info().ExpiresAt, time.Hour)
	unsaid.resume()
	require.Equal(t, "1", unsaid.run(count))
	require.Nil(t, unsaid.info().ExpiresAt)
	require.Equal(t, "pause", unsaid.info().Lifecycle.OnTimeout)
	code, _ := n.request(t, "PUT /sandboxes/"+unsaid.SandboxID+"/paused-retention", `{"pausedRetentionSeconds":null}`)
	require.Equal(t, http.StatusNoContent, code)
	unsaid.expireNow()
	await(t, "another pause on expiry", func() bool { return unsaid.info().State == "paused" })
	require.Nil(t, unsaid.info().ExpiresAt)

	doomed := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: new(int64(0)), AutoPause: new(false)})
	await(t, "a deletion on expiry", func() bool { return doomed.gone() && len(doomed.vmms()) == 0 })
}

func TestExpirySettings(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[sandbox]\nauto_pause = false\nauto_pause_retention = '2s'"+noPools)
	kept := n.create(t, "base")
	require.NoError(t, n.SetTimeout(t.Context(), kept.SandboxID, 60))
	_, err := n.Connect(t.Context(), kept.SandboxID, api.Connect{Timeout: new(int64(1))})
	require.NoError(t, err)
	require.Greater(t, kept.info().EndAt.Sub(kept.info().StartedAt), 59*time.Second, "connect must never shorten a life")
	kept.pause()

	unsaid := n.create(t, "base")
	require.Equal(t, "kill", unsaid.info().Lifecycle.OnTimeout)
	unsaid.expireNow()
	await(t, "a deletion on expiry", unsaid.gone)
	require.NotContains(t, n.logs(), "paused sandbox="+unsaid.SandboxID)

	paused := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: new(int64(0)), AutoPause: new(true)})
	await(t, "the end of the retention", paused.gone)
	require.Contains(t, n.logs(), "paused sandbox="+paused.SandboxID)

	require.Equal(t, "paused", kept.info().State, "a pause on request outlasts the retention")
	require.Nil(t, kept.info().ExpiresAt)
	kept.awaitDurable()
	require.NoError(t, n.Delete(t.Context(), kept.SandboxID))
	n.awaitEmpty(t)
	names := n.aenvRepo(t, "ls", "sandboxes/")
	require.NotContains(t, names, kept.SandboxID)
	require.NotContains(t, names, paused.SandboxID)
}

func TestRestart(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[storage]\ncommit_delay = '1h'")
	running, paused := n.create(t, "base"), n.create(t, "base")
	running.startCounter()
	paused.startCounter()
	paused.pause()
	key, vmm := n.process.APIKey(), running.vmms()
	require.Regexp(t, "^e2b_[0-9a-f]{40}$", key)
	require.Len(t, vmm, 1)

	n.process.Kill()
	n.start(t)
	require.Equal(t, key, n.process.APIKey())
	require.Equal(t, vmm, running.vmms(), "a killed node leaves its sandboxes running")
	require.Equal(t, "1", running.run(count))
	require.Equal(t, api.Local, paused.info().Durability)

	n.stop(t)
	require.Empty(t, n.processes())
	require.NoError(t, n.configure(""))
	n.start(t)
	require.Equal(t, "running", running.info().State)
	require.Equal(t, "2", running.run(count))
	paused.awaitDurable()

	// A durable sandbox needs only its record and the repository.
	require.NoError(t, n.Delete(t.Context(), running.SandboxID))
	n.stop(t)
	require.NoError(t, errors.Join(os.RemoveAll(n.path("staging")), os.RemoveAll(n.path("cache"))))
	n.start(t)
	require.Equal(t, "paused", paused.info().State)
	paused.resume()
	require.Equal(t, "1", paused.run(count))
}

func TestRestartWithAGuestThatIsCutOff(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	deaf, neighbour := n.create(t, "base"), n.create(t, "base")
	neighbour.startCounter()
	deaf.run("echo kept >file; sync; " + unplug)
	await(t, "the guest to be unplugged", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		_, err := n.Run(ctx, deaf.Sandbox, "true")
		return err != nil
	})
	end := neighbour.info().EndAt
	n.stop(t)
	stopped := time.Now()
	time.Sleep(time.Second)
	down := time.Since(stopped)
	n.start(t)
	require.NotContains(t, n.logs(), "cannot resume", "the node serves before it has given that guest up")
	require.Equal(t, "1", neighbour.run(count))
	require.Greater(t, neighbour.info().EndAt.Sub(end), down)

	_, err := n.Connect(t.Context(), deaf.SandboxID, api.Connect{})
	require.Equal(t, http.StatusConflict, status(err))
	require.ErrorContains(t, err, "the guest is the cause")
	deaf.pause()
	_, err = n.Connect(t.Context(), deaf.SandboxID, api.Connect{Memory: new(false)})
	require.NoError(t, err)
	require.Equal(t, "kept", deaf.run("cat file"))
}

func TestKilledDuringCommit(t *testing.T) {
	n := siblingNode(t, "[storage]\ncommit_delay = '0s'"+noPools)
	b := n.create(t, "base")
	b.startCounter()
	b.pause()
	b.awaitDurable()
	b.resume()
	sum := b.run("head -c 96M /dev/urandom >/dev/shm/big; tail -c 1M /dev/shm/big | md5sum")
	before := treeBytes(filepath.Join(n.repo(), "packs"))
	b.pause()
	await(t, "the commit's first pack", func() bool { return treeBytes(filepath.Join(n.repo(), "packs")) > before })
	for pid := range n.processes() { // only the block server is left
		id, err := strconv.Atoi(pid)
		require.NoError(t, err)
		require.NoError(t, syscall.Kill(id, syscall.SIGKILL))
	}
	n.process.Kill()
	n.aenvRepo(t, "verify", "sandboxes/"+b.SandboxID)

	n.start(t)
	b.awaitDurable()
	b.resume()
	require.Equal(t, "1\n"+sum, b.run(count+"; tail -c 1M /dev/shm/big | md5sum"))
}

func TestRaces(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, noPools)
	b := n.create(t, "base")
	b.startCounter()
	// together makes the calls at once, and returns the status of each failure.
	together := func(calls ...func(context.Context) error) []int {
		statuses := make([]int, len(calls))
		var running sync.WaitGroup
		for i, call := range calls {
			running.Go(func() {
				if err := call(t.Context()); err != nil {
					statuses[i] = max(status(err), 1)
				}
			})
		}
		running.Wait()
		return statuses
	}
	pause := func(ctx context.Context) error { return n.Pause(ctx, b.SandboxID) }
	remove := func(ctx context.Context) error { return n.Delete(ctx, b.SandboxID) }
	connect := func(ctx context.Context) error {
		_, err := n.Connect(ctx, b.SandboxID, api.Connect{Timeout: anHour})
		return err
	}
	require.ElementsMatch(t, []int{0, 409, 409, 409}, together(pause, pause, pause, pause))
	await(t, "the VMM to go", func() bool { return len(b.vmms()) == 0 })
	require.Equal(t, []int{0, 0, 0, 0}, together(connect, connect, connect, connect))
	require.Len(t, b.vmms(), 1)
	require.Equal(t, "1", b.run(count))

	statuses := together(pause, connect, remove, pause, connect)
	require.Zero(t, statuses[2], "delete wins")
	require.Subset(t, []int{0, 404, 409}, statuses)
	require.True(t, b.gone())
	n.awaitEmpty(t)
	require.NotContains(t, n.aenvRepo(t, "ls", "sandboxes/"), b.SandboxID)

	// A client that leaves during a create leaves no sandbox.
	ctx, leave := context.WithCancel(t.Context())
	left := make(chan api.Sandbox)
	go func() {
		sandbox, _ := n.Create(ctx, api.NewSandbox{TemplateID: "base"})
		left <- sandbox
	}()
	await(t, "the run to begin", func() bool {
		runs, _ := os.ReadDir(n.path("run", "vms"))
		return len(runs) > 0
	})
	leave()
	if won := <-left; won.SandboxID != "" {
		require.NoError(t, n.Delete(t.Context(), won.SandboxID))
	}
	n.awaitEmpty(t)
}

func TestFailedPauseLeavesTheSandboxRunning(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	b := n.create(t, "base")
	b.startCounter()
	require.Equal(t, "1", b.run("echo early >/dev/shm/early; "+count))

	// The capture is taken and sealed, but the record cannot be written.
	n.freezeRecords(t, true)
	defer n.freezeRecords(t, false)
	err := n.Pause(t.Context(), b.SandboxID)
	require.Equal(t, http.StatusInternalServerError, status(err))
	require.ErrorContains(t, err, "the node's records")
	require.Equal(t, "2", b.run(count))

	n.freezeRecords(t, false)
	b.pause()
	n.freezeRecords(t, true)
	_, err = n.Connect(t.Context(), b.SandboxID, api.Connect{})
	require.Equal(t, http.StatusInternalServerError, status(err))
	require.Equal(t, "paused", b.info().State, "a failed resume leaves it paused")
	n.freezeRecords(t, false)
	b.resume()
	require.Equal(t, "3\nearly", b.run(count+"; cat /dev/shm/early"))
}

func TestDeadMachineIsNotListed(t *testing.T) {
	t.Parallel()
	b := sharedNode(t).create(t, "base")
	_, _ = b.node.Run(t.Context(), b.Sandbox, "sudo sh -c 'echo c >/proc/sysrq-trigger'")
	await(t, "the sandbox to go", b.gone)
	require.Regexp(t, b.SandboxID+".*sysrq triggered crash", b.node.logs())
	ending, err := b.node.Ending(t.Context(), b.SandboxID)
	require.NoError(t, err)
	require.Equal(t, api.KernelPanic, ending.Reason)
}
