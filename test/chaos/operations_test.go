package chaos

import (
	"slices"
	"strings"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

// operation is a request on a marked sandbox, with the work behind it.
type operation struct {
	name string
	// from is the sandbox's state before, and to its state once the request has taken effect.
	from, to string
	// committed says that from now on the operation must take effect, answered or not.
	committed string
	// replaces says that it gives a running sandbox another VMM.
	replaces   bool
	before, do func(*box) error // before may be nil
	// made checks what else it has made. answered says that do has succeeded.
	made   func(b *box, answered bool, f fault)
	points []string // in the order in which they are passed
}

const (
	capturePoints = "capture.begun capture.frozen capture.written seal.admitted seal.drafted seal.recorded capture.sealed "
	startPoints   = "start.opened start.restored start.answered "
	uploadPoints  = "upload.written upload.flushed upload.manifested "
	deletePoints  = "delete.concluded delete.destroyed "
)

var operations = []operation{
	{
		name: "pause", from: running, to: api.Local, committed: "pause.recorded", do: (*box).pause,
		points: strings.Fields(capturePoints + "pause.recorded pause.stopped sync.drafted sync.recorded"),
	},
	{
		name: "resume-local", from: api.Local, to: running, committed: "resume.recorded", do: (*box).resume,
		points: strings.Fields(startPoints + "resume.recorded drop.unrecorded"),
	},
	{
		name: "delete-local", from: api.Local, to: gone, committed: "delete.concluded", do: (*box).delete,
		points: strings.Fields(deletePoints + "unname.begun unname.done drop.unrecorded"),
	},
	{
		name: "commit", from: running, to: api.Durable, committed: "upload.written", do: (*box).pause,
		points: strings.Fields(uploadPoints + "commit.stored commit.named commit.recorded drop.unrecorded"),
	},
	{
		name: "resume-durable", from: api.Durable, to: running, committed: "resume.recorded", do: (*box).resume,
		points: strings.Fields(startPoints + "resume.recorded"),
	},
	{
		name: "delete-durable", from: api.Durable, to: gone, committed: "delete.concluded", do: (*box).delete,
		points: strings.Fields(deletePoints + "unname.begun unname.done"),
	},
	{
		name: "delete-running", from: running, to: gone, committed: "delete.concluded", do: (*box).delete,
		points: strings.Fields(deletePoints),
	},
	{
		name: "fork", from: running, to: running, do: (*box).fork, made: checkChildren,
		points: strings.Fields(capturePoints + "fork.captured " + startPoints + "fork.started drop.unrecorded"),
	},
	{
		name: "checkpoint", from: running, to: running, do: (*box).checkpoint, made: checkCheckpoint,
		points: strings.Fields(capturePoints + "checkpoint.captured checkpoint.recorded upload.manifested commit.stored commit.named commit.recorded drop.unrecorded"),
	},
	{
		name: "rollback", from: running, to: running, replaces: true, made: checkCheckpoint,
		before: (*box).checkpoint, do: (*box).rollback,
		points: strings.Fields("rollback.frozen " + startPoints + "rollback.recorded"),
	},
	{
		name: "snapshot", from: running, to: running, do: (*box).snapshot, made: checkSnapshot,
		points: strings.Fields(capturePoints + uploadPoints + "snapshot.stored snapshot.named drop.unrecorded"),
	},
}

func (op operation) local() bool { return op.from == api.Local || op.to == api.Local }

func (op operation) isCommittedAt(point string) bool {
	return op.committed != "" && slices.Index(op.points, point) >= slices.Index(op.points, op.committed)
}

// fork makes two children, and notes those that the node answers with.
func (b *box) fork() error {
	results, err := b.node.Fork(b.t.Context(), b.SandboxID, api.Fork{Count: new(int64(2)), Timeout: anHour})
	for _, result := range results {
		if result.Error != nil {
			err = result.Error
		} else {
			b.children = append(b.children, &box{Sandbox: *result.Sandbox, t: b.t, node: b.node})
		}
	}
	return err
}

// checkChildren also holds children whose answer was lost to being whole.
func checkChildren(b *box, _ bool, f fault) {
	children := b.children
	for _, other := range b.node.list(b.t) {
		known := func(child *box) bool { return child.SandboxID == other.SandboxID }
		if other.SandboxID != b.SandboxID && !slices.ContainsFunc(children, known) {
			_ = other.resume() // for its token, unless it has failed
			children = append(children, other)
		}
	}
	for _, child := range children {
		if child.sums = b.sums; f.endsRuns && child.settle() == gone {
			child.ended(api.StorageFailure, true)
		} else {
			child.checkMarks()
		}
	}
}

func (b *box) checkpoint() error {
	_, err := b.node.Checkpoint(b.t.Context(), b.SandboxID, api.NewCheckpoint{})
	b.checkpointed = err == nil
	return err
}

func (b *box) rollback() error {
	_, err := b.node.Rollback(b.t.Context(), b.SandboxID, api.Rollback{CheckpointID: new(int64(1))})
	return err
}

// checkCheckpoint lets one whose answer was lost be absent, but not incomplete.
func checkCheckpoint(b *box, _ bool, _ fault) {
	all, err := b.node.Checkpoints(b.t.Context(), b.SandboxID)
	if b.state() == gone {
		if b.checkpointed || len(all) > 0 {
			b.forkFailed()
		}
		return
	}
	require.NoError(b.t, err)
	if b.checkpointed || len(all) > 0 {
		b.run("rm /dev/shm/mark /data/mark")
		require.NoError(b.t, b.rollback())
		b.checkMarks()
	}
}

// forkFailed starts a child from the checkpoint that has outlasted the sandbox, and then deletes that.
func (b *box) forkFailed() {
	results, err := b.node.Fork(b.t.Context(), b.SandboxID, api.Fork{CheckpointID: new(int64(1)), Timeout: anHour})
	require.NoError(b.t, err)
	require.Nil(b.t, results[0].Error)
	(&box{Sandbox: *results[0].Sandbox, t: b.t, node: b.node, sums: b.sums}).checkMarks()
	require.NoError(b.t, b.node.DeleteCheckpoint(b.t.Context(), b.SandboxID, 1))
}

// checkSnapshot lets one whose answer was lost be absent, but not incomplete.
func checkSnapshot(b *box, answered bool, _ fault) {
	named := false
	for _, err := range b.node.Snapshots(b.t.Context(), "", b.snapshotName()) {
		require.NoError(b.t, err)
		named = true
	}
	if answered || named {
		b.node.aenvRepo(b.t, "verify", b.snapshotName())
		b.checkSnapshot()
	}
}
