package chaos

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo/location"
	"aenv/repo/store/oss/osstest"
	"aenv/server/api"
)

const smallHomeMiB = 512

func mountTmpfs(t *testing.T, dir string, mib int) {
	require.NoError(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprintf("size=%dm,mode=700", mib)))
	t.Cleanup(func() { require.NoError(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
}

func (n *node) resizeHome(bytes int64) error {
	return syscall.Mount("", n.home, "", syscall.MS_REMOUNT, fmt.Sprint("size=", bytes))
}

// fillDisk leaves the home no free block, and goes on taking what the node frees.
func (n *node) fillDisk(t *testing.T) {
	t.Helper()
	squeeze := func() error {
		var disk syscall.Statfs_t
		// This fails if more has been written meanwhile.
		return errors.Join(syscall.Statfs(n.home, &disk), n.resizeHome(int64(disk.Blocks-disk.Bfree)*disk.Bsize))
	}
	eventually(t, "a full disk", squeeze)
	ctx, cancel := context.WithCancel(context.Background())
	var filling sync.WaitGroup
	filling.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			_ = squeeze()
		}
	})
	n.stopFilling = func() { cancel(); filling.Wait() }
}

func (n *node) makeRoom(t *testing.T) {
	t.Helper()
	if n.stopFilling != nil {
		n.stopFilling()
		n.stopFilling = nil
		require.NoError(t, n.resizeHome(smallHomeMiB<<20))
	}
}

// freeDisk also restarts the node, whose pools would stay empty for a while.
func (n *node) freeDisk(t *testing.T) {
	t.Helper()
	n.makeRoom(t)
	n.restart(t)
}

func TestFullDiskAtEveryPoint(t *testing.T) {
	n := newNode(t, config{local: true, homeMiB: smallHomeMiB})
	strikeEverywhere(t, n, fault{name: "full-disk", strike: (*node).fillDisk, mend: (*node).freeDisk, answers: true, turn: 2})
}

func TestFullDisk(t *testing.T) {
	longOnly(t)
	n := newNode(t, config{local: true, homeMiB: smallHomeMiB})
	live, paused, doomed := n.marked(t), n.marked(t), n.create(t, "base")
	paused.pauseAndSettle()
	vmms := live.vmms()
	n.fillDisk(t)
	await(t, "the cache and the pools to give up their room", func() bool {
		segments, _ := filepath.Glob(n.path("cache", "*.data"))
		return len(segments) == 0 && len(processesOf(vmm)) == 2
	})
	refused := func(err error) {
		t.Helper()
		require.Contains(t, []int{http.StatusTooManyRequests, http.StatusServiceUnavailable}, status(err), "%v", err)
	}
	refused(live.pause())
	refused(live.snapshot())
	refused(live.fork())
	refused(paused.resume())
	_, err := n.Create(t.Context(), api.NewSandbox{TemplateID: "base"})
	refused(err)
	require.Equal(t, live.sums, live.run(readMarks))

	n.killAPI()
	n.start(t)
	require.Equal(t, vmms, live.vmms())
	require.Equal(t, api.Local, paused.state())
	require.NoError(t, doomed.delete())
	doomed.ended(api.Deleted, false)

	// A guest's write waits for room.
	written := make(chan error, 1)
	go func() {
		_, err := live.try("dd if=/dev/zero of=/data/late bs=1M count=4 conv=fsync status=none")
		written <- err
	}()
	select {
	case err := <-written:
		require.FailNow(t, "the write did not wait", "%v", err)
	case <-time.After(3 * time.Second):
	}
	n.makeRoom(t)
	require.NoError(t, <-written)

	n.freeDisk(t)
	doomed.ended(api.Deleted, false)
	live.pauseAndSettle()
	live.checkMarks()
	paused.checkMarks()
	n.clear(t)
}

// coldStart restarts everything without a cache.
func (n *node) coldStart(t *testing.T) {
	t.Helper()
	require.NoError(t, n.process.Stop())
	require.NoError(t, os.RemoveAll(n.path("cache")))
	n.start(t)
}

// onS3 returns a node whose store lies behind a proxy that can fail.
func onS3(t *testing.T, c config) (*node, *osstest.Proxy) {
	needSuite(t)
	s3, proxy := osstest.New(t)
	_, err := location.Init(t.Context(), s3.Location("repo"))
	require.NoError(t, err)
	local := &node{}
	for _, name := range append(local.names(t, "booted/"), "base") {
		local.aenvRepo(t, "push", name, s3.Location("repo"))
	}
	c.repo = proxy.Location("repo")
	return newNode(t, c), proxy
}

func denyAll(osstest.Request) osstest.Fault { return osstest.Denied }

func TestFailingStore(t *testing.T) {
	longOnly(t)
	n, proxy := onS3(t, config{})
	outages := []struct {
		name  string
		begin func()
	}{
		{"denied", func() { proxy.SetPlan(denyAll) }},
		{"reset", func() { proxy.SetOutage(osstest.Refuse) }},
		{"silent", func() { proxy.SetOutage(osstest.Hang) }},
	}
	for _, outage := range outages {
		t.Run(outage.name, func(t *testing.T) {
			b, doomed := n.marked(t), n.marked(t)
			b.checkMarks() // so that the node has what it will read
			doomed.pauseAndSettle()
			outage.begin()
			proxy.ResetStats()

			// Nothing that needs the store is acknowledged, and nothing else waits for it.
			ctx, giveUp := context.WithCancel(t.Context())
			answer := make(chan error, 1)
			go func() {
				_, err := n.Snapshot(ctx, b.SandboxID, api.NewSnapshot{Name: b.snapshotName()})
				answer <- err
			}()
			await(t, "the snapshot to meet the store", func() bool { return proxy.Stats().Total.Requests > 0 })
			giveUp()
			require.Error(t, <-answer)
			require.NoError(t, b.pause())
			require.NoError(t, doomed.delete())
			require.Equal(t, api.Local, b.state())

			proxy.SetPlan(nil)
			proxy.SetOutage(osstest.Up)
			b.awaitState(api.Durable)
			n.aenvRepo(t, "verify", "sandboxes/"+b.SandboxID)
			b.checkMarks()
			n.clear(t)
		})
	}
	t.Run("flaky", func(t *testing.T) {
		proxy.SetPlan(osstest.Random(uint64(seed), 0.15))
		defer proxy.SetPlan(nil)
		b := n.marked(t)
		require.NoError(t, b.snapshot())
		b.pauseAndSettle()
		n.coldStart(t)
		b.checkMarks()
		b.checkSnapshot()
		require.NotEmpty(t, proxy.Stats().Faults)
		n.clear(t)
	})
	t.Run("past the read deadline", func(t *testing.T) {
		b := n.create(t, "base")
		b.run("dd if=/dev/urandom of=/data/far bs=1M count=6 oflag=direct status=none")
		b.pauseAndSettle()
		n.config.readDeadline = "5s"
		n.coldStart(t)
		require.NoError(t, b.resume())
		b.run("dd if=/dev/zero of=/dev/null count=1 status=none")
		proxy.SetPlan(denyAll)
		_, err := b.try("dd if=/data/far of=/dev/null bs=4k skip=1000 count=1 iflag=direct")
		require.Error(t, err)
		proxy.SetPlan(nil)
		// A failed page of memory ends it. A failed block does not, and marks its ending all the same.
		if err := b.delete(); status(err) != http.StatusNotFound {
			require.NoError(t, err)
		}
		ending, err := n.Ending(t.Context(), b.SandboxID)
		require.NoError(t, err)
		require.True(t, ending.Infrastructure, "%+v", ending)
		require.Contains(t, ending.Message, "storage")
		n.clear(t)
	})
}

// damage overwrites bytes all over every file under dir, and returns how many files it found.
func damage(t *testing.T, dir string) (files int) {
	pick := random(t)
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
			return nil //nolint:nilerr // a live cache removes files
		}
		f, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return nil //nolint:nilerr // likewise
		}
		files++
		for at := pick.Int64N(min(info.Size(), 4096)); at < min(info.Size(), 64<<20) && err == nil; at += 1 + pick.Int64N(32<<10) {
			_, err = f.WriteAt([]byte{byte(pick.Uint32())}, at)
		}
		return errors.Join(err, f.Close())
	}))
	return files
}

func TestDamagedCache(t *testing.T) {
	n := newNode(t, config{})
	b := n.marked(t)
	for _, harm := range []func(){
		func() { // the chunks, under an index that vouches for them
			require.NoError(t, n.process.Stop())
			segments, _ := filepath.Glob(n.path("cache", "*.data"))
			require.NotEmpty(t, segments)
			for _, segment := range segments {
				damage(t, segment)
			}
			n.start(t)
		},
		func() { // everything, after a crash
			n.killAll(t)
			require.Positive(t, damage(t, n.path("cache")))
			n.start(t)
		},
		func() { // gone from under the block server
			eventually(t, "the cache to go", func() error { return os.RemoveAll(n.path("cache")) })
		},
	} {
		b.pauseAndSettle()
		harm()
		b.checkMarks()
	}
	n.clear(t)
}

func TestDamagedCapture(t *testing.T) {
	n := newNode(t, config{local: true})
	b := n.marked(t)
	b.pauseAndSettle()
	require.NoError(t, n.process.Stop())
	files, _ := filepath.Glob(n.path("staging", "captures", "*", "*"))
	for _, file := range files {
		if filepath.Base(file) != "record.json" {
			require.NoError(t, os.Truncate(file, 100))
		}
	}
	n.start(t)
	b.ended(api.StorageFailure, true)
	require.NoError(t, os.RemoveAll(n.path("staging", "lost")), "kept for the operator")
	n.clear(t)
}
