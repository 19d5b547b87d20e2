package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

func TestCollectingBesideARunningNode(t *testing.T) {
	t.Parallel()
	first, n := sharedNode(t), newNode(t, "[storage]\ncommit_delay = '1h'"+noPools)
	source := first.create(t, "base")
	source.startCounter()
	first.aenvRepo(t, "push", source.snapshot("collected"), n.repo())
	running, paused := n.create(t, "collected"), n.create(t, "collected")
	paused.pause()
	collect := func() {
		for range 2 {
			n.aenvRepo(t, "gc", "--grace", "0s")
		}
	}

	// No name is left, and neither guest has read git yet.
	n.aenvRepo(t, "rm", "collected")
	collect()
	require.Regexp(t, "^1\ngit version", running.run(count+"; git --version"))
	require.NoError(t, n.Delete(t.Context(), running.SandboxID))

	// A node that is down still keeps what its local captures build on.
	n.stop(t)
	collect()
	require.NoError(t, os.RemoveAll(n.path("cache")))
	n.start(t)
	paused.resume()
	require.Regexp(t, "^1\ngit version", paused.run(count+"; git --version"))
	n.aenvRepo(t, "verify", paused.snapshot("child"))

	require.NoError(t, n.Delete(t.Context(), paused.SandboxID))
	n.aenvRepo(t, "rm", "child")
	n.awaitEmpty(t)
	n.stop(t)
	collect()
	require.Less(t, treeBytes(n.repo()), int64(16<<10))
}

func TestScheduledCollectionTakesExpiredSnapshots(t *testing.T) {
	t.Parallel()
	first, n := sharedNode(t), newNode(t, "[gc]\ninterval = '200ms'\ngrace = '0s'")
	b := first.create(t, "base")
	brief, err := first.Snapshot(t.Context(), b.SandboxID, api.NewSnapshot{Retention: anHour})
	require.NoError(t, err)
	require.False(t, brief.ExpiresAt.IsZero())

	first.aenvRepo(t, "push", brief.SnapshotID, n.repo()) // while the collector runs
	require.Contains(t, n.aenvRepo(t, "show", brief.SnapshotID), "Expires")
	n.aenvRepo(t, "verify")
	n.aenvRepo(t, "expire", brief.SnapshotID, "1s")
	await(t, "the packs to be collected", func() bool { return treeBytes(filepath.Join(n.repo(), "packs")) == 0 })
	require.Equal(t, "[]", strings.TrimSpace(n.aenvRepo(t, "ls", "--json")))
}
