package blockd

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/repo"
)

func mapPrivately(t testing.TB, path string, size int) []byte {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	defer f.Close()
	memory, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	require.NoError(t, err)
	return memory
}

func TestRunsOfOneSourceShareMemory(t *testing.T) {
	n := newNode(t)
	src, want := n.boot().capture("template", 1, 100, Seal{Shared: true})
	a, b := n.open(src, want), n.open(src, want)
	require.Equal(t, a.Memory, b.Memory)
	require.Equal(t, a.State, b.State)
	require.NotEqual(t, a.Disks, b.Disks)

	mapped := mapPrivately(t, a.Memory, memorySize)
	require.True(t, bytes.Equal(want.memory, mapped))
	clear(mapped[:pageSize])
	require.NoError(t, unix.Munmap(mapped))
	a.close()
	b.close()

	// The pages are still cached for the next run.
	reads := n.status().Reads
	c := n.open(src, want)
	n.requireFile(c.Memory, want.memory)
	require.Equal(t, reads, n.status().Reads)

	f, err := os.OpenFile(c.Memory, os.O_RDWR, 0)
	require.NoError(t, err)
	defer f.Close()
	_, err = f.WriteAt([]byte("changed"), 0)
	require.ErrorIs(t, err, syscall.EROFS)
	require.Error(t, unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, pageSize))
	require.ErrorIs(t, f.Truncate(0), syscall.EPERM)
	require.Eventually(t, func() bool {
		got, _ := os.ReadFile(c.Memory)
		return bytes.Equal(want.memory, got)
	}, patience, poll)
	require.ErrorIs(t, writeAt(c.Disks[0], []byte("xx"), diskSize-1), syscall.ENOSPC)
}

func TestAnotherUserReachesOnlyABoundFile(t *testing.T) {
	n := newNode(t, func(cfg *Config) { require.NoError(t, os.MkdirAll(cfg.RunDir, 0o755)) })
	v := n.boot()
	asOther := func(dir, path string) ([]byte, error) {
		entered, err := os.Open(dir) // so that the directories above it do not matter
		require.NoError(t, err)
		defer entered.Close()
		cat := exec.Command("cat", "/proc/self/fd/3/"+path)
		cat.ExtraFiles = []*os.File{entered}
		cat.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 54321, Gid: 54321}}
		return cat.CombinedOutput()
	}
	out, err := asOther(n.cfg.RunDir, mountName+"/"+filepath.Base(v.Memory))
	require.Error(t, err)
	require.Contains(t, string(out), "Permission denied")

	jail := t.TempDir()
	require.NoError(t, os.Chmod(jail, 0o755))
	require.NoError(t, os.WriteFile(jail+"/memory", nil, 0o600))
	require.NoError(t, unix.Mount(v.Memory, jail+"/memory", "", unix.MS_BIND, ""))
	defer func() { require.NoError(t, unix.Unmount(jail+"/memory", unix.MNT_DETACH)) }()
	out, err = asOther(jail, "memory")
	require.NoError(t, err)
	require.True(t, bytes.Equal(v.want.memory, out))
}

func TestReusedCaptureNameGetsANewInode(t *testing.T) {
	n := newNode(t)
	v := n.boot()
	src, first := v.capture("c", 1, 10, Seal{})
	old := n.open(src, first)
	require.NoError(t, n.Drop(n.ctx, "c"))
	_, err := n.Open(n.ctx, "late", src, 0)
	require.ErrorIs(t, err, repo.ErrNotFound)
	n.requireSource(v.capture("c", 2, 10, Seal{}))
	n.requireFile(old.Memory, first.memory)
}

func TestUnusedSourcesAreBoundedAndSpareTemplates(t *testing.T) {
	n := newNode(t)
	n.boot().close()
	n.boot().close()
	v := n.boot()
	template := v.Memory
	var sources []Source
	for i := range 2 * warmSources {
		src, _ := v.capture(fmt.Sprint("c", i), i, 1, Seal{})
		sources = append(sources, src)
	}
	v.close()
	for _, src := range sources {
		n.open(src, content{}).close() // to warm it
		n.open(src, content{}).close()
	}
	require.Len(t, regularFiles(n.mountPoint()), 1+2*warmSources)
	require.Equal(t, template, n.boot().Memory)
}

func TestForksDivergeAndLeaveNothing(t *testing.T) {
	n := newNode(t)
	source := n.boot()
	fork, want := source.capture("fork", 100, 200, Seal{Shared: true})
	var children []*vm
	for range 16 {
		children = append(children, n.open(fork, want))
	}
	require.NoError(t, n.Drop(n.ctx, "fork"))
	require.NoError(t, source.change(101, 1))

	manifests := make([]Source, len(children))
	var work sync.WaitGroup
	for i, v := range children {
		work.Go(func() {
			if assert.NoError(t, v.change(i, 5)) && assert.NoError(t, v.tryCapture(v.name, Seal{})) {
				var err error
				manifests[i].Manifest, err = n.Commit(n.ctx, v.name)
				assert.NoError(t, err)
			}
		})
	}
	work.Wait()
	for i, v := range children {
		n.requireFile(v.Disks[0], v.want.disk)
		n.requireSource(manifests[i], v.want)
		require.NoError(t, n.Drop(n.ctx, v.name))
	}
	n.requireFile(source.Disks[0], source.want.disk)
	n.requireFile(children[0].Memory, want.memory)
	require.Len(t, regularFiles(n.cfg.StagingDir), 2, "all runs live, and hold only the source's upper and device state")
	require.Less(t, n.status().StagingBytes, int64(200<<10))

	_, err := n.Begin(n.ctx, source.name, "abandoned")
	require.NoError(t, err)
	for _, v := range append(children, source, source) {
		v.close()
	}
	status := n.status()
	require.Empty(t, status.Runs)
	require.Empty(t, status.Captures)
	require.Zero(t, status.StagingBytes)
	require.Empty(t, regularFiles(n.cfg.StagingDir))
	require.NoDirExists(t, n.cfg.StagingDir+"/captures/abandoned")
	for _, path := range []string{source.Disks[0], children[0].Memory} {
		_, err := os.ReadFile(path)
		require.ErrorIs(t, err, os.ErrNotExist)
	}
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", status.PID))
	require.NoError(t, err)
	for _, fd := range descriptors {
		path, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", status.PID, fd.Name()))
		require.NotRegexp(t, "/staging/.*/", path)
	}
}

func TestDisksAlone(t *testing.T) {
	n := newNode(t)
	v := n.boot()
	whole, before := v.capture("whole", 1, 50, Seal{})
	rebooted := func(c content) content { return content{disk: c.disk, memory: n.fresh.memory} }

	require.NoError(t, v.change(2, 50))
	require.NoError(t, v.BeginDisks(v.ctx, v.name, "disks"))
	require.NoError(t, v.Seal(v.ctx, v.name, "disks", Seal{DisksOnly: true, Shared: true}))
	middle := rebooted(v.want.clone())
	n.requireSource(Source{Capture: "disks"}, middle)
	disks := n.commit("disks")
	m, err := n.repo.Manifest(n.ctx, disks.Manifest)
	require.NoError(t, err)
	require.Nil(t, m.Machine)
	require.Len(t, m.Volumes, 1)

	later, after := v.capture("later", 3, 5, Seal{})
	n.requireSource(later, after) // the run has kept its memory
	n.requireSource(disks, middle)
	n.requireSource(whole, before)
	whole.DiskOnly = true
	n.requireSource(whole, rebooted(before))
}

func TestManifestOfACapture(t *testing.T) {
	n := newNode(t)
	v := n.boot()
	require.Empty(t, v.State)
	seal := Seal{Machine: repo.Machine{Runtime: "qemu", CPUs: 2}, Annotations: map[string]string{"k": "v"}}
	v.capture("first", 1, 50, seal)
	first := n.commit("first")
	require.Equal(t, first, n.commit("first"))
	require.NoError(t, v.tryCapture("idle", seal))
	idle := n.commit("idle")

	a, err := n.repo.Manifest(n.ctx, first.Manifest)
	require.NoError(t, err)
	require.Equal(t, n.image.Manifest, a.Parent)
	require.Equal(t, "user", a.Image.User)
	require.Equal(t, seal.Machine, *a.Machine)
	require.Equal(t, seal.Annotations, a.Annotations)
	b, err := n.repo.Manifest(n.ctx, idle.Manifest)
	require.NoError(t, err)
	require.Equal(t, first.Manifest, b.Parent)
	require.Equal(t, a.Volumes, b.Volumes, "what was not touched adds no layer")

	misses := n.status().Cache.Misses
	n.requireFile(n.open(idle, v.want).Memory, v.want.memory)
	require.Equal(t, misses, n.status().Cache.Misses, "the commit has warmed the cache")
}
