package blockd

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"aenv/blockdev/internal/workset"
	"aenv/cache"
	"aenv/repo"
	"aenv/repo/location"
	"aenv/repo/store/oss/osstest"
)

// newS3Node returns a node whose server reads a bucket through the proxy.
func newS3Node(t *testing.T, cacheBytes int64) (*node, *osstest.Proxy) {
	s3, proxy := osstest.New(t)
	r, err := location.Init(t.Context(), s3.Location("repo"))
	require.NoError(t, err)
	n := newNode(t, func(cfg *Config) { cfg.Repo, cfg.CacheBytes = proxy.Location("repo"), cacheBytes })
	n.repo = r
	return n, proxy
}

// store commits a manifest behind the server's back.
func (n *node) store(volumes map[string][]byte) Source {
	w := n.repo.NewWriter(n.ctx, repo.WriterOptions{})
	defer w.Close()
	var m repo.Manifest
	for name, data := range volumes {
		layer := w.NewLayer()
		require.NoError(n, layer.Write(0, data))
		digest, err := layer.Finish()
		require.NoError(n, err)
		m.Volumes = append(m.Volumes, repo.Volume{Name: name, Size: int64(len(data)), Layers: []repo.Digest{digest}})
	}
	digest, err := w.Commit(&m)
	require.NoError(n, err)
	return Source{Manifest: digest}
}

func (n *node) storeSnapshot(c content) Source {
	return n.store(map[string][]byte{repo.RootVolume: c.disk, repo.MemoryVolume: c.memory, repo.StateVolume: c.state})
}

// chill restarts the server with an empty cache.
func (n *node) chill() {
	require.NoError(n, n.Shutdown(n.ctx))
	require.NoError(n, os.RemoveAll(n.cfg.CacheDir))
	n.start()
}

// places are the pages of memory and of the disk that a pretend guest reads.
type places struct{ memory, disk []int }

func scatter(rng *rand.Rand, size, count int) []int { return rng.Perm(size / pageSize)[:count] }

func (v *vm) visit(p places) {
	memory := mapPrivately(v, v.Memory, len(v.want.memory))
	for _, page := range p.memory {
		require.True(v, bytes.Equal(v.want.memory[page*pageSize:][:pageSize], memory[page*pageSize:][:pageSize]))
	}
	require.NoError(v, unix.Munmap(memory))
	disk, err := os.Open(v.Disks[0])
	require.NoError(v, err)
	defer disk.Close()
	got := make([]byte, pageSize)
	for _, page := range p.disk {
		_, err := disk.ReadAt(got, int64(page*pageSize))
		require.NoError(v, err)
		require.True(v, bytes.Equal(v.want.disk[page*pageSize:][:pageSize], got))
	}
}

// record returns a snapshot with a working set of two stages.
func (n *node) record(plain Source, want content, first, later places) Source {
	plain.Record = true
	v := n.open(plain, want)
	v.visit(first)
	require.NoError(n, n.Mark(n.ctx, v.name))
	v.visit(later)
	digest, err := n.SaveRecording(n.ctx, v.name)
	require.NoError(n, err)
	v.close()
	return Source{Manifest: digest}
}

func (n *node) workingSet(src Source) workset.Set {
	m, err := n.repo.Manifest(n.ctx, src.Manifest)
	require.NoError(n, err)
	volume, ok := m.Volume(repo.WorkingSetVolume)
	require.True(n, ok)
	opened, err := n.repo.NewReader(n.repo).Volume(n.ctx, volume)
	require.NoError(n, err)
	data := make([]byte, volume.Size)
	require.NoError(n, opened.ReadAt(n.ctx, data, 0))
	set, err := workset.Decode(data)
	require.NoError(n, err)
	return set
}

func pagesOf(ranges []repo.Range) (pages []int) {
	for _, r := range ranges {
		for off := r.Offset; off < r.End(); off += pageSize {
			pages = append(pages, int(off/pageSize))
		}
	}
	return pages
}

func TestPrefetchRemovesTheFetchesOfARecordedRun(t *testing.T) {
	n, proxy := newS3Node(t, 512<<20)
	const size, hot = 48 << 20, 8 << 20
	want, rng := content{random(1, size), random(2, hot), random(3, 5000)}, rand.New(rand.NewPCG(1, 1))
	first, later := places{memory: scatter(rng, hot, 200)}, places{disk: scatter(rng, hot, 300)}
	plain := n.storeSnapshot(want)
	recorded := n.record(plain, want, first, later)
	set := n.workingSet(recorded)
	require.Subset(t, pagesOf(set.First[repo.MemoryVolume]), first.memory)
	require.Equal(t, slices.Sorted(slices.Values(later.disk)), pagesOf(set.Later[repo.RootVolume]))
	require.Empty(t, regularFiles(filepath.Join(n.cfg.RunDir, recordName)))

	gets := func() osstest.Count { return proxy.Stats().Kinds[osstest.Get] }
	run := func(v *vm) (requests int64) {
		before := gets().Requests
		n.requireFile(v.State, want.state)
		v.visit(first)
		v.visit(later)
		v.close()
		return gets().Requests - before
	}
	n.chill()
	require.Greater(t, run(n.open(plain, want)), int64(60), "without a working set")

	n.chill()
	proxy.ResetStats()
	v := n.open(recorded, want)
	total := int64(len(want.state))
	for _, r := range slices.Concat(faultedRanges(set.First[repo.MemoryVolume], hot), workset.Widen(set.Later[repo.RootVolume], repo.MaxChunk, 0, size)) {
		total += r.Length
	}
	require.Eventually(t, func() bool { return n.status().Cache.Prefetched*repo.MaxChunk >= total }, patience, poll)
	misses := n.status().Cache.Misses
	run(v)
	require.Equal(t, misses, n.status().Cache.Misses, "no read had to start a fetch")
	require.Less(t, gets().Requests, int64(30))
	require.Less(t, gets().BytesOut, int64(2*hot+1<<20), "the rest of the image stays in the store")
}

func TestDescendantsStartWithTheirWorkingSetInThePageCache(t *testing.T) {
	n := newNode(t)
	want := content{n.fresh.disk, random(2, memorySize), random(3, 5000)}
	first := places{memory: scatter(rand.New(rand.NewPCG(1, 1)), memorySize, 200)}
	template := n.record(n.storeSnapshot(want), want, first, places{})
	parent := n.open(template, want)
	require.Len(t, parent.Disks, 1)
	paused, want := parent.capture("paused", 1, 500, Seal{})

	requireNoReads := func(src Source) {
		v, before := n.open(src, want), n.status().Reads
		f, err := os.Open(v.Memory)
		require.NoError(t, err)
		defer f.Close()
		for _, page := range first.memory {
			_, err := f.ReadAt(make([]byte, pageSize), int64(page*pageSize))
			require.NoError(t, err)
		}
		require.Equal(t, before, n.status().Reads)
		n.requireFile(v.Memory, want.memory)
	}
	requireNoReads(paused)
	durable := n.commit("paused")
	requireNoReads(durable)
	require.Equal(t, n.workingSet(template), n.workingSet(durable))
}

func TestBadWorkingSetIsIgnored(t *testing.T) {
	n := newNode(t)
	want := content{n.fresh.disk, random(2, 1<<20), random(3, 5000)}
	outside := []repo.Range{{Offset: 1<<20 - pageSize, Length: 1 << 20}, {Offset: 1 << 40, Length: pageSize}}
	for _, set := range [][]byte{
		[]byte("AENVWSET\x63"),
		make([]byte, workset.MaxEncoded+1),
		workset.Set{First: workset.Stage{repo.MemoryVolume: outside, repo.RootVolume: outside, "absent": outside}}.Encode(),
	} {
		n.requireSource(n.store(map[string][]byte{
			repo.RootVolume: want.disk, repo.MemoryVolume: want.memory, repo.StateVolume: want.state, repo.WorkingSetVolume: set,
		}), want)
	}
	require.Eventually(t, func() bool { return bytes.Contains([]byte(n.log()), []byte("version is 99")) }, patience, poll)
	require.Contains(t, n.log(), "the limit is 1048576")
	require.ErrorIs(t, n.Mark(n.ctx, n.boot().name), repo.ErrInvalid)
}

func TestDeadRecordingIsCleared(t *testing.T) {
	n := newNode(t)
	n.open(Source{Manifest: n.image.Manifest, Record: true}, n.fresh)
	n.kill()
	n.start()
	require.NoDirExists(t, filepath.Join(n.cfg.RunDir, recordName))
}

// compare reads a file from start to end, in the small requests of a guest.
func compare(path string, want []byte) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	got := make([]byte, 128<<10)
	for part := range slices.Chunk(want, len(got)) {
		if _, err := io.ReadFull(f, got); err != nil {
			return err
		}
		if !bytes.Equal(got, part) {
			return &os.PathError{Op: "compare", Path: path, Err: syscall.EBADMSG}
		}
	}
	return nil
}

func TestSequentialReadersShareFewRequests(t *testing.T) {
	n, proxy := newS3Node(t, 512<<20)
	want := content{disk: random(1, 32<<20), memory: n.fresh.memory}
	src := n.store(map[string][]byte{repo.RootVolume: want.disk})
	proxy.SetLatency(10 * time.Millisecond)
	var readers errgroup.Group
	for _, v := range []*vm{n.open(src, want), n.open(src, want), n.open(src, want)} {
		readers.Go(func() error { return compare(v.Disks[0], want.disk) })
	}
	require.NoError(t, readers.Wait())
	gets := proxy.Stats().Kinds[osstest.Get]
	require.Less(t, gets.Requests, int64(64), "for 3 times 256 reads")
	require.Less(t, gets.BytesOut, int64(len(want.disk))*11/10)
}

func TestCacheKeepsToItsLimitUnderTenTimesAsMuch(t *testing.T) {
	n, _ := newS3Node(t, cache.MinBytes)
	var readers errgroup.Group
	var runs []*vm
	for seed := range 5 {
		disk := random(seed, 2*cache.MinBytes)
		v := n.open(n.store(map[string][]byte{repo.RootVolume: disk}), content{memory: n.fresh.memory})
		v.want.disk, runs = disk, append(runs, v)
	}
	for _, v := range runs {
		readers.Go(func() error { return compare(v.Disks[0], v.want.disk) })
	}
	done := make(chan error, 1)
	go func() { done <- readers.Wait() }()
	var peak int64
	for len(done) == 0 {
		peak = max(peak, allocated(n.cfg.CacheDir))
		time.Sleep(4 * poll)
	}
	require.NoError(t, <-done)
	require.LessOrEqual(t, peak, int64(cache.MinBytes))
	require.Greater(t, peak, int64(cache.MinBytes/2))
	require.Positive(t, n.status().Cache.Evicted)
	require.LessOrEqual(t, n.status().Cache.MemoryBytes, memoryTier())
}

// allocated lists first and measures second, so it never counts a file beside its successor.
func allocated(dir string) (total int64) {
	for _, path := range regularFiles(dir) {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) == nil {
			total += stat.Blocks * 512
		}
	}
	return total
}

func TestUnmountedShareStallsReads(t *testing.T) {
	n := newNode(t)
	v := n.boot()
	empty := t.TempDir()
	swap := func() {
		require.NoError(t, unix.Renameat2(unix.AT_FDCWD, n.cfg.Repo, unix.AT_FDCWD, empty, unix.RENAME_EXCHANGE))
	}
	swap()
	result := make(chan error)
	go func() { result <- compare(v.Disks[0], v.want.disk) }()
	n.waitForStalls(1)
	require.Contains(t, n.log(), "is it mounted?")
	swap()
	require.NoError(t, <-result)
}

func TestMissingPackIsNoOutage(t *testing.T) {
	n := newNode(t)
	v := n.boot()
	require.NoError(t, os.RemoveAll(filepath.Join(n.cfg.Repo, "packs")))
	require.ErrorIs(t, compare(v.Disks[0], v.want.disk), syscall.EIO)
	require.Contains(t, n.log(), "it is missing")
}
