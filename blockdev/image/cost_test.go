package image

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/blockdev/image/internal/tree"
	"aenv/repo"
)

// cost returns the bytes that a step adds to the repository.
func (f *fixture) cost(step func()) int64 {
	before := f.stored()
	step()
	return f.stored() - before
}

// addTree imports entries as fromTar does once it has read them, which spares
// tests the time of archiving hundreds of thousands of files.
func (f *fixture) addTree(name string, paths []string) repo.Digest {
	im := &importer{ctx: f.t.Context(), repo: f.Repo, name: name, w: f.NewWriter(f.t.Context(), repo.WriterOptions{})}
	defer im.w.Close()
	t, err := im.newTree(0)
	require.NoError(f.t, err)
	entries := make([]tree.Entry, len(paths))
	for i, path := range paths {
		chunk, err := im.w.Put([]byte(path))
		require.NoError(f.t, err)
		entries[i] = tree.Entry{Path: path, Inode: &tree.Inode{
			Type: tree.Regular, Perm: 0o644, Size: int64(len(path)), Data: []tree.Piece{{Chunk: chunk}},
			Sec: 1700000000 + int64(chunk.Digest[0]), Nsec: uint32(chunk.Digest[1]) << 20,
		}}
	}
	require.NoError(f.t, t.Apply(entries))
	m, err := im.build(t, &repo.Image{})
	require.NoError(f.t, err)
	ref, err := im.publish(m)
	require.NoError(f.t, err)
	return ref.Manifest
}

func TestOneFileCostsLittleInALargeTree(t *testing.T) {
	// A third each: one huge directory, a directory of many packages, and a deep tree.
	var paths []string
	for i := range 200000 / 3 {
		paths = append(paths, fmt.Sprintf("data/sample-%d.json", i), fmt.Sprintf("modules/package%d/lib/%d.js", i/20, i),
			fmt.Sprintf("src/%d/%d/%d/file%d.c", i/8000, i/800, i/40, i))
	}
	f := newFixture(t)
	t.Logf("first import: %d KiB", f.cost(func() { f.addTree("base", paths) })>>10)
	var digest repo.Digest
	for i, added := range []string{"data/new.json", "modules/new/index.js", "src/0/0/0/new.c"} {
		cost := f.cost(func() { digest = f.addTree(fmt.Sprint("other", i), append(paths, added)) })
		t.Logf("%s: %d KiB", added, cost>>10)
		require.Less(t, cost, int64(300<<10))
	}
	f.check(digest)
}

func TestTaskImagesCostTheirUniqueFiles(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	var unique int64 // random bytes are their own compressed size
	newPackage := func(dir string) (files []it.File) {
		for i := range 10 + rng.IntN(60) {
			size := rng.IntN(4096 << rng.IntN(6))
			files = append(files, it.Reg(fmt.Sprintf("%s/%d/file%d", dir, i/20, i), string(it.Bytes(rng, size))))
			unique += int64(size)
		}
		return files
	}
	var base [][]it.File
	for i := range 40 {
		base = append(base, newPackage(fmt.Sprint("usr/lib/package", i)))
	}
	f, usual := newFixture(t), plainLayer(t, slices.Concat(base...)...)
	var digest repo.Digest
	for task := range 20 {
		own := newPackage(fmt.Sprint("app/task", task))
		layers := []testLayer{usual, plainLayer(t, own...)}
		if task%2 == 1 { // the same files, in layers that no other image has
			var cuts [3][]it.File
			for _, files := range slices.Concat(base, [][]it.File{own}) {
				i := rng.IntN(len(cuts))
				cuts[i] = append(cuts[i], files...)
			}
			layers = []testLayer{plainLayer(t, cuts[0]...), plainLayer(t, cuts[1]...), plainLayer(t, cuts[2]...)}
		}
		l := newLayout(t)
		digest = f.add(l.source(l.image(hostConfig, layers...)), fmt.Sprint("task", task), Options{})
		require.NoError(t, os.RemoveAll(l.dir))
	}
	ratio := float64(f.stored()) / float64(unique)
	t.Logf("%d MiB of unique files are stored in %.3f times that", unique>>20, ratio)
	require.LessOrEqual(t, ratio, 1.1)
	f.check(digest)
}

func TestRecutLayersShareTheirListings(t *testing.T) {
	var files []it.File
	for i := range 10000 {
		files = append(files, it.Reg(fmt.Sprintf("%d/%d", i/50, i), fmt.Sprint(i)))
	}
	f, l := newFixture(t), newLayout(t)
	f.add(l.source(l.image(hostConfig, plainLayer(t, files...))), "whole", Options{})
	recut := l.source(l.image(hostConfig, plainLayer(t, files[6000:]...), plainLayer(t, files[:6000]...)))
	require.Less(t, f.cost(func() { f.add(recut, "recut", Options{}) }), int64(10*len(files)), "a digest alone is 32 bytes a file")
}

func TestDebian(t *testing.T) {
	archive := filepath.Join(os.Getenv("AENV_TEST_ASSETS"), "rootfs.tar")
	if _, err := os.Stat(archive); err != nil {
		t.Skip("SKIPPED: AENV_TEST_ASSETS does not name a directory with rootfs.tar")
	}
	f := newFixture(t)
	var digest repo.Digest
	t.Logf("first import: %d KiB", f.cost(func() { f.add("tar:"+archive, "base", Options{}) })>>10)

	changed := filepath.Join(t.TempDir(), "rootfs.tar")
	it.Run(t, "cp", archive, changed)
	small := tempFile(t, it.Bytes(rand.New(rand.NewPCG(1, 0)), 12000))
	it.Run(t, "tar", "-rf", changed, "-C", filepath.Dir(small), "--transform", "s,^,./etc/,", filepath.Base(small))
	cost := f.cost(func() { digest = f.add("tar:"+changed, "other", Options{}) })
	t.Logf("one more file of 12 KB: %d KiB", cost>>10)
	require.Less(t, cost, int64(200<<10))
	require.Empty(t, it.Run(t, "tar", "--compare", "--numeric-owner", "-f", changed, "-C", f.mount(digest)))
}
