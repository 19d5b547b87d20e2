package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
	"aenv/server/api"
)

func (b *box) checkpoint() api.Checkpoint {
	b.t.Helper()
	c, err := b.node.Checkpoint(b.t.Context(), b.SandboxID, api.NewCheckpoint{})
	require.NoError(b.t, err)
	return c
}

func (b *box) checkpoints() []api.Checkpoint {
	b.t.Helper()
	all, err := b.node.Checkpoints(b.t.Context(), b.SandboxID)
	require.NoError(b.t, err)
	return all
}

// rollback ignores the reply, so the old token has to work.
func (b *box) rollback(checkpoint int64) {
	b.t.Helper()
	_, err := b.node.Rollback(b.t.Context(), b.SandboxID, api.Rollback{CheckpointID: &checkpoint, Timeout: anHour})
	require.NoError(b.t, err)
}

// children takes the result of a fork.
func (n *node) children(t *testing.T) func([]api.ForkResult, error) []*box {
	return func(results []api.ForkResult, err error) (boxes []*box) {
		t.Helper()
		require.NoError(t, err)
		for _, result := range results {
			require.Nil(t, result.Error)
			boxes = append(boxes, n.own(t, *result.Sandbox))
		}
		return boxes
	}
}

// step moves the counter on, notes that on the disk, and prints all notes.
const step = count + ` >>steps; echo $(<steps)`

func TestRollbackToAnyCheckpoint(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "[storage]\ncommit_delay = '1h'\n")
	b := n.create(t, "base")
	b.startCounter()
	for i, want := range []string{"1", "1 2", "1 2 3"} {
		require.Equal(t, want, b.run(step))
		c := b.checkpoint()
		require.Equal(t, []any{i + 1, i, api.Local}, []any{c.CheckpointID, c.ParentID, c.Durability})
	}
	before := b.info()
	undone, err := b.daemon().Start(t.Context(), guest.Command{Script: "sleep 600"})
	require.NoError(t, err)
	undone.Close()
	b.rollback(3)
	b.run("true") // which may get the same PID
	_, err = undone.Reattach(t.Context())
	require.ErrorIs(t, err, guest.ErrNotFound)
	b.rollback(1)
	require.Equal(t, before, b.info(), "its ID, tokens and times stay")
	first := b.run("cat /proc/sys/kernel/random/uuid")
	require.Equal(t, "1 2", b.run(step))
	b.rollback(1)
	require.NotEqual(t, first, b.run("cat /proc/sys/kernel/random/uuid"))
	b.rollback(3)
	require.Equal(t, "1 2 3 4", b.run(step))

	// They outlast a killed node, become durable, and serve a paused sandbox too.
	n.process.Kill()
	require.NoError(t, n.configure(""))
	n.start(t)
	await(t, "durable checkpoints", func() bool { return !strings.Contains(fmt.Sprint(b.checkpoints()), api.Local) })
	b.pause()
	b.awaitDurable()
	require.Equal(t, api.Durable, b.checkpoint().Durability)
	require.NoError(t, n.DeleteCheckpoint(t.Context(), b.SandboxID, 1))
	require.Zero(t, b.checkpoints()[0].ParentID)
	b.rollback(2)
	require.Equal(t, "1 2 3", b.run(step))
	b.rollback(4)
	require.Equal(t, "1 2 3 4 5", b.run(step))

	_, err = n.Rollback(t.Context(), b.SandboxID, api.Rollback{CheckpointID: new(int64(1))})
	require.Equal(t, http.StatusNotFound, status(err))
	require.ErrorContains(t, err, "has no checkpoint 1")
	child := n.children(t)(n.Fork(t.Context(), b.SandboxID, api.Fork{CheckpointID: new(int64(2))}))[0]
	require.NoError(t, n.Delete(t.Context(), b.SandboxID))
	require.Equal(t, "1 2 3", child.run(step))
	await(t, "its names to go", func() bool { return !strings.Contains(n.aenvRepo(t, "ls"), b.SandboxID) })
}

func TestAFailedRollbackLeavesTheSandboxRunning(t *testing.T) {
	t.Parallel()
	n := siblingNode(t, "")
	b := n.create(t, "base")
	b.startCounter()
	b.checkpoint()
	require.Equal(t, "1", b.run(count))
	obstacle := n.path("run", "vms", b.SandboxID+".2") // of its next run
	require.NoError(t, os.WriteFile(obstacle, nil, 0o600))
	_, err := n.Rollback(t.Context(), b.SandboxID, api.Rollback{CheckpointID: new(int64(1))})
	require.Error(t, err)
	require.Equal(t, "2", b.run(count))
	b.rollback(1)
	require.Equal(t, "1", b.run(count))
}

func TestAHundredForksDiffer(t *testing.T) {
	n := sharedNode(t)
	b := n.create(t, "base")
	b.startCounter()
	require.Equal(t, "1", b.run(count))
	b.pause()
	seen := map[string]bool{}
	for _, child := range b.fork(100) {
		before := time.Now().Unix()
		words := strings.Fields(child.run(count + `; read -r random </proc/sys/kernel/random/uuid; echo $random $E2B_SANDBOX_ID $EPOCHSECONDS`))
		require.Equal(t, []string{"2", child.SandboxID}, []string{words[0], words[2]})
		now, _ := strconv.ParseInt(words[3], 10, 64)
		require.True(t, before-5 <= now && now <= time.Now().Unix()+1, "its time is %d, not %d", now, before)
		seen[words[1]], seen[child.SandboxID], seen[child.EnvdAccessToken] = true, true, true
		require.NoError(t, n.Delete(t.Context(), child.SandboxID))
	}
	require.Len(t, seen, 300)
}

func TestCLITree(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	id := u.start()
	u.sh(id, "echo one >note")
	require.Equal(t, "1", u.ok("checkpoint", "create", id, "--name", "set\x1b[2Jup", "--flush"))
	u.sh(id, "echo two >note")
	u.ok("checkpoint", "create", id, "--name", "tried", "--flush")
	u.ok("checkpoint", "create", id)
	u.ok("rollback", id, "1")
	require.Equal(t, "4", u.ok("checkpoint", "create", id))
	child := u.own(u.ok("fork", id, "--checkpoint", "tried")).SandboxID
	snapshot := u.ok("snapshot", "create", child)
	grandchildren := strings.Fields(u.ok("fork", snapshot, "-n", "2"))
	u.own(grandchildren[0])
	u.ok("rm", child, grandchildren[1])
	require.Equal(t, "two", u.sh(grandchildren[0], "cat note"))
	require.Equal(t, `base
└─ `+id+`  running
   └─ #1 set\x1b[2Jup
      ├─ #2 tried
      │  ├─ #3
      │  └─ `+child+`  deleted
      │     └─ snapshot `+strings.TrimSuffix(snapshot, ":default")+`
      │        └─ `+grandchildren[0]+`  running
      └─ #4  (head)`, u.ok("tree", grandchildren[0][:8], "-o", "table"))

	require.Regexp(t, `Reason +deleted\n.*\nInfrastructure +false`, u.ok("ending", child, "-o", "table"))
	u.fails(1, "has not ended", "ending", id)
	u.fails(1, `no checkpoint named "other"`, "rollback", id, "other")
	u.ok("checkpoint", "rm", id, "3", "#4")
	require.Equal(t, "1\n2", u.ok("checkpoint", "ls", id, "-o", "id"))

	first := "checkpoints/" + id + "/1"
	require.Equal(t, "one", u.ok("snapshot", "cat", first, "/home/user/note"))
	require.Contains(t, u.ok("snapshot", "files", snapshot, "/home/user", "-o", "id"), "/home/user/note")
	require.Contains(t, u.ok("snapshot", "diff", first, snapshot, "/home/user", "--patch"), "+++ b/note\n@@ -1,1 +1,1 @@\n-one\n+two")
	u.ok("snapshot", "rm", snapshot)
}
