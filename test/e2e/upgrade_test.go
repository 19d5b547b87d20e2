package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/launch"
)

// The last release writes a home, with its own guest daemon. This one takes it over twice:
// first with the old block server and VMMs still running, and then after a full stop.
func TestAHomeOfTheLastReleaseOpensAndRuns(t *testing.T) {
	t.Parallel()
	needGuests(t)
	release := os.Getenv("AENV_TEST_RELEASE")
	if release == "" {
		t.Skip("SKIPPED: `make test` builds the last release, if the checkout has its commit")
	}
	dir := t.TempDir()
	log, err := os.Create(filepath.Join(dir, "node.log"))
	require.NoError(t, err)
	old := launch.Options{Server: filepath.Join(release, "aenv-server"), Home: filepath.Join(dir, "home"), Log: log, Env: []string{"AENV_RUNTIME=" + runtimeName}}
	n := &node{log: log, options: old}
	require.NoError(t, os.Mkdir(old.Home, 0o700))
	require.NoError(t, n.configure("[storage]\ncommit_delay = '0s'"))
	require.NoError(t, launch.Setup(old, filepath.Join(assets, "kernel"), "tar:"+filepath.Join(assets, "rootfs.tar")))
	t.Cleanup(func() {
		if err := n.close(); err != nil || t.Failed() {
			t.Errorf("%v\n%s", err, n.logs())
		}
	})
	n.start(t)

	marked := func() *box {
		b := n.create(t, "base")
		b.startCounter()
		b.run("echo kept >file")
		return b
	}
	checkpoint := func(b *box) {
		_, err := n.Checkpoint(t.Context(), b.SandboxID, api.NewCheckpoint{})
		require.NoError(t, err)
		b.run(count)
	}
	durable, parked, deleted := marked(), marked(), n.create(t, "base")
	checkpoint(durable)
	durable.pause()
	durable.awaitDurable()
	require.NoError(t, n.Delete(t.Context(), deleted.SandboxID))
	n.stop(t)
	require.NoError(t, n.configure("[storage]\ncommit_delay = '1h'"))
	n.start(t)
	local, running := marked(), marked()
	checkpoint(running)
	local.pause()
	vmms := running.vmms()
	require.NoError(t, n.process.Leave())

	n.options.Server = filepath.Join(bin, "aenv-server")
	n.start(t)
	require.Equal(t, vmms, running.vmms())
	require.Equal(t, "2", running.run(count))
	require.Equal(t, []string{api.Local, api.Durable}, []string{local.info().Durability, durable.info().Durability})
	ending, err := n.Ending(t.Context(), deleted.SandboxID)
	require.NoError(t, err)
	require.Equal(t, api.Deleted, ending.Reason)
	n.stop(t)
	_, err = launch.Start(t.Context(), old)
	require.Error(t, err, "the old release would take every sandbox for gone")
	require.Contains(t, n.logs(), "written by a newer release")

	require.NoError(t, n.configure("[storage]\ncommit_delay = '0s'"))
	n.start(t)
	for b, want := range map[*box]string{running: "3", parked: "1", local: "1", durable: "2"} {
		b.resume()
		b.run("head -c 8M /dev/urandom >large; sync; rm large") // which has the node ask the old daemon what it does not know
		b.pause()
		b.awaitDurable()
		b.resume()
		require.Equal(t, want+"\nkept", b.run(count+"; cat file"))
	}
	for _, b := range []*box{running, durable} {
		_, err := n.Rollback(t.Context(), b.SandboxID, api.Rollback{CheckpointID: new(int64(1))})
		require.NoError(t, err)
		require.Equal(t, "1", b.run(count))
	}
	_, err = n.Get(t.Context(), deleted.SandboxID)
	require.Equal(t, http.StatusNotFound, status(err))
	n.aenvRepo(t, "verify")
}
