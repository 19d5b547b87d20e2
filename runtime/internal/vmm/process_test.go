package vmm

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime/network"
)

// shell runs a script in place of a VMM.
func shell(t *testing.T, script string) (*Process, string) {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPED: network namespaces need root")
	}
	ns, err := network.New()
	require.NoError(t, err)
	defer ns.Close()
	dir := t.TempDir()
	p, err := Start(Command{Runtime: "sh", Dir: dir, Net: ns, Path: "/bin/sh", Args: []string{"-c", script}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Stop()) })
	return p, dir
}

func TestConsoleIsBounded(t *testing.T) {
	// Reopening makes the output blocking, so that none is dropped.
	p, dir := shell(t, `exec >`+Console+`; seq 199000; echo Kernel panic: why; seq 199001 200000; printf 'last\033[2J words\n'; exit 3`)
	<-p.Done()
	require.ErrorContains(t, p.Err(), "sh exited (exit status 3)")
	require.ErrorContains(t, p.Err(), "199999\n200000\nlast[2J words")
	require.ErrorContains(t, p.Err(), "output:\nKernel panic: why\n199990\n")
	log, err := os.Stat(filepath.Join(dir, logName))
	require.NoError(t, err)
	require.LessOrEqual(t, log.Size(), int64(logLimit))
}

func TestALentFileComesBackForGood(t *testing.T) {
	p, dir := shell(t, "exec sleep 600")
	path := filepath.Join(dir, "capture")
	writer, err := os.Create(path)
	require.NoError(t, err)
	require.ErrorContains(t, p.reclaim(path), "keeps its capture open")
	require.NoError(t, writer.Close())
	require.NoError(t, p.reclaim(path))
}

func TestEnvironmentStaysBehind(t *testing.T) {
	t.Setenv("AENV_API_KEY", "secret")
	p, _ := shell(t, `echo "key=$AENV_API_KEY."`)
	<-p.Done()
	require.ErrorContains(t, p.Err(), "key=.")
}

func TestDialReportsAnExit(t *testing.T) {
	p, _ := shell(t, `echo no such option`)
	_, err := p.Dial(t.Context(), "never.sock")
	require.ErrorContains(t, err, "no such option")
}

func TestReusedIDIsLeftAlone(t *testing.T) {
	p, dir := shell(t, "exec sleep 600")
	_, err := Attach(dir, "qemu")
	require.ErrorContains(t, err, "it runs on sh")

	stale := t.TempDir()
	data, err := json.Marshal(record{PID: p.PID(), Started: "another boot/1", Info: p.Info})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(stale, recordName), data, 0o600))
	_, err = Attach(stale, "sh")
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.NoError(t, Reap(stale))
	require.False(t, p.pidfd.exited())
}

func TestReapWithoutRecord(t *testing.T) {
	p, dir := shell(t, "exec sleep 600")
	other, _ := shell(t, "exec sleep 600")
	require.NoError(t, os.Truncate(filepath.Join(dir, recordName), 5))
	require.NoError(t, Reap(dir))
	require.True(t, p.pidfd.exited())
	require.False(t, other.pidfd.exited())
	require.NoError(t, Reap(dir))
	require.NoError(t, Reap(filepath.Join(dir, "absent")))
}
