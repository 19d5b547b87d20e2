package blockd

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func (n *node) packBytes() (total int64) {
	for _, path := range regularFiles(filepath.Join(n.cfg.Repo, "packs")) {
		info, err := os.Stat(path)
		require.NoError(n, err)
		total += info.Size()
	}
	return total
}

// scatter puts each page of data into memory, backwards and with gaps.
func (v *vm) scatter(data []byte) {
	off := int64(len(v.want.memory))
	for page := range slices.Chunk(data, pageSize) {
		off -= 2 * pageSize
		copy(v.want.memory[off:off+pageSize], page)
		v.dirty[off] = true
	}
}

func (v *vm) write(data []byte, off int64) {
	copy(v.want.disk[off:], data)
	require.NoError(v, writeAt(v.Disks[0], data, off))
}

// stores commits the VM as it is, checks the result, and returns the packs' growth.
func (v *vm) stores() (Source, int64) {
	before := v.packBytes()
	v.want.state = []byte("state")
	require.NoError(v, v.tryCapture(v.name, Seal{}))
	committed := v.commit(v.name)
	v.requireSource(committed, v.want)
	return committed, v.packBytes() - before
}

func TestAPageIsStoredOnce(t *testing.T) {
	const file, little = 1 << 20, 100 << 10
	n, data := newNode(t), random(7, file)

	reader := n.boot()
	reader.requireFile(reader.Disks[0], n.fresh.disk)
	reader.scatter(n.fresh.disk)
	_, grown := reader.stores()
	require.Less(t, grown, int64(little), "memory that holds what was read")

	writer := n.boot()
	writer.write(data, 0)
	writer.scatter(data)
	_, grown = writer.stores()
	require.InDelta(t, file, grown, little, "a file on the disk and in memory")

	sibling := n.boot()
	sibling.write(data, 3*pageSize)
	sibling.scatter(data)
	_, grown = sibling.stores()
	require.Less(t, grown, int64(little), "the same at another place in a sibling")
}

func TestNoChunkBringsAnotherSandboxsDataAlong(t *testing.T) {
	n, data := newNode(t), random(7, 1<<20)
	owner, other := n.boot(), n.boot()
	owner.write(data, 0)
	owner.stores()
	for off := 5 * pageSize; off < len(data); off += repo.MaxChunk {
		copy(data[off:], "all but one page of each chunk is the same")
	}
	other.write(data, 0)
	_, grown := other.stores()
	require.Greater(t, grown, int64(len(data)))
}

func TestACollectedPackIsNotBorrowedFrom(t *testing.T) {
	n, data := newNode(t), random(7, 1<<20)
	before := regularFiles(filepath.Join(n.cfg.Repo, "packs"))
	first, second := n.boot(), n.boot()
	first.write(data, 0)
	first.stores()
	for _, pack := range regularFiles(filepath.Join(n.cfg.Repo, "packs")) {
		if !slices.Contains(before, pack) {
			require.NoError(t, os.Remove(pack))
		}
	}
	second.write(data, pageSize)
	_, grown := second.stores()
	require.Greater(t, grown, int64(len(data)))
}

func TestForksOfAPausedRunStoreItOnce(t *testing.T) {
	n := newNode(t)
	parent, want := n.boot().capture("parent", 1, 300, Seal{})
	parent.Shared = true
	var layers []repo.Digest
	for i := range 2 {
		child := n.open(parent, want)
		require.NoError(t, child.change(10+i, 1))
		committed, _ := child.stores()
		m, err := n.repo.Manifest(n.ctx, committed.Manifest)
		require.NoError(t, err)
		memory, _ := m.Volume(repo.MemoryVolume)
		require.Len(t, memory.Layers, 2)
		layers = append(layers, memory.Layers[0])
	}
	require.Equal(t, layers[0], layers[1])
}

func TestAResumedRunMapsItsTemplate(t *testing.T) {
	n := newNode(t)
	_, base := n.boot().capture("template", 1, 1000, Seal{Shared: true})
	template := n.commit("template")
	template.Shared = true
	v := n.open(template, base)
	requirePatched := func(from Source, want content) string {
		from.Patched = true
		resumed := n.open(from, want)
		defer resumed.close()
		memory, err := os.ReadFile(resumed.Memory)
		require.NoError(t, err)
		require.True(t, bytes.Equal(base.memory, memory))
		patch, err := os.ReadFile(resumed.Patch)
		require.NoError(t, err)
		for _, e := range resumed.PatchExtents {
			copy(memory[e.Offset:], patch[e.FileOffset:][:e.Length])
		}
		require.True(t, bytes.Equal(want.memory, memory))
		return resumed.Memory
	}
	require.Equal(t, v.Memory, requirePatched(v.capture("first", 2, 40, Seal{})))
	first := n.commit("first")
	firstWant := v.want.clone()
	require.Equal(t, v.Memory, requirePatched(v.capture("second", 3, 40, Seal{})))

	large, want := v.capture("large", 4, 800, Seal{})
	large.Patched = true
	whole := n.open(large, want)
	require.Empty(t, whole.Patch, "it is over a third of the template")
	n.requireFile(whole.Memory, want.memory)
	whole.close()
	v.close()

	// A server that has not opened the template makes one base for all.
	require.NoError(t, n.Shutdown(n.ctx))
	n.start()
	n.requireSource(first, firstWant)
	require.Equal(t, requirePatched(first, firstWant), requirePatched(first, firstWant))
}

func TestDiscardKeepsWhatWasWrittenSinceTheMark(t *testing.T) {
	n := newNode(t)
	v := n.boot()
	mark := func(always bool) []Written {
		marked, err := n.MarkWrites(n.ctx, v.name, 64<<10, always)
		require.NoError(t, err)
		return marked
	}
	v.write(random(1, pageSize), 0)
	require.Empty(t, mark(true), "it holds too little")
	v.write(random(2, 1<<20), 0)
	old := mark(false)[0]
	require.Equal(t, []repo.Range{{Length: 2 << 20}}, old.Ranges)
	require.Empty(t, mark(false), "nothing was written since")
	free, staged := mark(true)[0], n.status().StagingBytes

	require.NoError(t, n.Discard(n.ctx, v.name, old))
	n.requireFile(v.Disks[0], v.want.disk)

	kept := random(3, pageSize)
	v.write(kept, 8*pageSize)
	free.Ranges = []repo.Range{{Offset: 100, Length: 1<<20 - 200}, {Offset: -5, Length: 9000}, {Offset: 1 << 62, Length: 1 << 62}}
	require.NoError(t, n.Discard(n.ctx, v.name, free))
	copy(v.want.disk[pageSize:1<<20-pageSize], n.fresh.disk[pageSize:])
	copy(v.want.disk[8*pageSize:], kept)
	n.requireFile(v.Disks[0], v.want.disk)
	require.Less(t, n.status().StagingBytes, staged-900<<10)
	_, grown := v.stores()
	require.Less(t, grown, int64(20<<10))

	free.Disk = 1
	require.ErrorIs(t, n.Discard(n.ctx, v.name, free), repo.ErrInvalid)
}

func TestWantedFilesAreThoseThatRunsRead(t *testing.T) {
	n, tree, image := newNode(t), t.TempDir(), filepath.Join(t.TempDir(), "image")
	require.NoError(t, os.Mkdir(filepath.Join(tree, "dir"), 0o755))
	files := map[string][]byte{"dir/twice": random(1, 5000), "part": random(2, 10*pageSize), "unread": random(3, pageSize)}
	for name, data := range files {
		require.NoError(t, os.WriteFile(filepath.Join(tree, name), data, 0o644))
	}
	out, err := exec.Command("mke2fs", "-qt", "ext4", "-b", "4096", "-O", "^has_journal", "-d", tree, image, "2M").CombinedOutput()
	require.NoError(t, err, "%s", out)
	n.fresh.disk, err = os.ReadFile(image)
	require.NoError(t, err)
	n.image = n.addImage(diskSize)
	m, err := n.repo.Manifest(n.ctx, n.image.Manifest)
	require.NoError(t, err)
	demand := func() int64 {
		pages, err := n.Demand(n.ctx, m.Volumes[0])
		require.NoError(t, err)
		return pages / pageSize
	}
	read := func(from Source, data []byte) {
		disk, err := os.Open(n.open(from, n.fresh).Disks[0])
		require.NoError(t, err)
		defer disk.Close()
		_, err = disk.ReadAt(make([]byte, len(data)), int64(bytes.Index(n.fresh.disk, data)))
		require.NoError(t, err)
	}
	require.Zero(t, demand())
	read(n.image, files["dir/twice"])
	read(n.image, files["dir/twice"])
	read(n.image, files["part"][2*pageSize:5*pageSize])
	read(Source{Manifest: n.image.Manifest, Uncounted: true}, files["unread"])
	require.EqualValues(t, 7, demand())
	wanted, err := n.WantedFiles(n.ctx, m.Volumes[0])
	require.NoError(t, err)
	require.Equal(t, []Wanted{
		{Path: "/part", Ranges: []repo.Range{{Offset: 2 * pageSize, Length: 3 * pageSize}}},
		{Path: "/dir/twice", Ranges: []repo.Range{{Length: 5000}}, Often: true},
	}, wanted)
}
