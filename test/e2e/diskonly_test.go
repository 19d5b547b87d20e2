package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

func TestDiskOnlyPauseAndSnapshot(t *testing.T) {
	t.Parallel()
	n := sharedNode(t)
	b := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, EnvVars: map[string]string{"KEPT": "yes"}, AutoResume: &api.AutoResume{Enabled: true}})
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	b.startCounter()
	first := b.run("echo one >file; " + bootID)

	snapshot, err := n.Snapshot(t.Context(), b.SandboxID, api.NewSnapshot{Memory: new(false)})
	require.NoError(t, err)
	require.NotContains(t, n.aenvRepo(t, "show", "--json", snapshot.SnapshotID), `"memory"`)
	b.pause()
	require.Equal(t, "full", b.info().PauseMode)
	require.Equal(t, "1", b.run("echo two >>file; "+count), "the source of a disk's snapshot keeps its memory")

	require.NoError(t, n.PauseWith(t.Context(), b.SandboxID, api.Pause{Memory: new(false)}))
	b.awaitDurable()
	require.Equal(t, "filesystem", b.info().PauseMode)
	_, err = n.Run(t.Context(), b.Sandbox, "true")
	require.ErrorContains(t, err, "was not found", "traffic must not boot it")
	_, err = n.Connect(t.Context(), b.SandboxID, api.Connect{Timeout: anHour, CPUCount: new(int64(1)), MemoryMB: new(int64(256))})
	require.NoError(t, err)
	require.Equal(t, "one two yes user 1 "+b.SandboxID, b.run("echo $(<file) $KEPT $USER $(nproc) $E2B_SANDBOX_ID"))
	second := b.run("echo three >>file; sync; " + bootID)
	require.NotEqual(t, first, second)

	b.pause()
	_, err = n.Connect(t.Context(), b.SandboxID, api.Connect{Timeout: anHour, Memory: new(false)})
	require.NoError(t, err)
	require.NotEqual(t, second, b.run(bootID))
	require.Equal(t, "one two three", b.run("echo $(<file)"))
	require.Equal(t, "one", n.create(t, snapshot.SnapshotID).run("cat file"))
}
