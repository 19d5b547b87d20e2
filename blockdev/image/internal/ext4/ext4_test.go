package ext4

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/blockdev/image/internal/tree"
	"aenv/repo"
)

// unwritten stands for contents that only e2fsck is to check, which does not read them.
var unwritten = &repo.Chunk{Size: repo.MaxChunk}

// memory keeps chunks by their address in memory.
type memory map[*repo.Chunk][]byte

func (m memory) Put(data []byte) (*repo.Chunk, error) {
	if len(data) == 0 || len(data) > repo.MaxChunk {
		return nil, fmt.Errorf("a chunk of %d bytes", len(data))
	}
	c := &repo.Chunk{Size: uint32(len(data))}
	m[c] = bytes.Clone(data)
	return c, nil
}

func (m memory) load(t testing.TB, files ...it.File) *tree.Inode {
	tr := tree.New()
	entries, err := tree.ReadTar(t.Context(), bytes.NewReader(it.Tar(t, files...)), tree.Marked, m, &tr.Budget)
	require.NoError(t, err)
	require.NoError(t, tr.Apply(entries))
	return tr.Root
}

// build writes a file system to a file, and has e2fsck check it.
func (m memory) build(t testing.TB, root *tree.Inode, size int64) string {
	v, err := Build(t.Context(), root, size, m)
	require.NoError(t, err)
	f, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	defer f.Close()
	require.NoError(t, f.Truncate(v.Size))
	var end int64
	for _, e := range v.Extents {
		require.GreaterOrEqual(t, e.Offset, end, "extents overlap")
		end = e.Offset + e.Length
		if e.Chunk != unwritten {
			_, err := f.WriteAt(m[e.Chunk][e.Skip:][:e.Length], e.Offset)
			require.NoError(t, err)
		}
	}
	require.LessOrEqual(t, end, v.Size)
	it.Fsck(t, f.Name())
	return f.Name()
}

func buildFiles(t testing.TB, size int64, files ...it.File) string {
	m := memory{}
	return m.build(t, m.load(t, files...), size)
}

func newDir() *tree.Inode {
	return &tree.Inode{Type: tree.Directory, Perm: 0o755, Children: map[string]*tree.Inode{}}
}

func TestSizes(t *testing.T) {
	const group = 128 << 20
	files := it.Random(rand.New(rand.NewPCG(1, 0)), 60)
	for _, size := range []int64{0, MinSize, MinSize + 4097, group - 4096, group, group + 4096, group + 3<<20, 3*group + 5<<20, 32*group + 3<<20, 33 * group, 1 << 40} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			dir, _ := it.Mount(t, buildFiles(t, size, files...))
			it.RequireFiles(t, dir, files)
		})
	}
	for _, size := range []int64{-1, MinSize - 1, MaxSize + 1} {
		_, err := Build(t.Context(), newDir(), size, memory{})
		require.ErrorContains(t, err, "is not between 16 MiB and 8 TiB")
	}
}

func TestRandomTreesSurviveFilling(t *testing.T) {
	for seed, c := range []struct {
		files int
		size  int64
	}{{0, MinSize}, {300, 24 << 20}, {1500, 64 << 20}, {2500, 150 << 20}} {
		t.Run(fmt.Sprint(c.files), func(t *testing.T) {
			files := it.Random(rand.New(rand.NewPCG(uint64(seed), 1)), c.files)
			image := buildFiles(t, c.size, files...)
			dir, unmount := it.Mount(t, image)
			it.RequireFiles(t, dir, files)
			fill(t, filepath.Join(dir, "lost+found"))
			unmount()
			it.Fsck(t, image)

			dir, unmount = it.Mount(t, image)
			require.NoError(t, os.RemoveAll(filepath.Join(dir, "lost+found")))
			it.RequireFiles(t, dir, files)
			entries, err := os.ReadDir(dir)
			require.NoError(t, err)
			for _, e := range entries {
				require.NoError(t, os.RemoveAll(filepath.Join(dir, e.Name())))
			}
			require.NoError(t, os.Mkdir(filepath.Join(dir, "lost+found"), 0o700))
			unmount()
			it.Fsck(t, image)
		})
	}
}

// fill takes every free inode, and then the free blocks.
func fill(t *testing.T, dir string) {
	f, err := os.Create(filepath.Join(dir, "large"))
	require.NoError(t, err)
	defer f.Close()
	for i := 0; err == nil; i++ {
		err = syscall.Mkfifo(filepath.Join(dir, fmt.Sprint(i)), 0o600)
	}
	require.ErrorIs(t, err, syscall.ENOSPC)
	data := bytes.Repeat([]byte{0xa5}, 256<<10)
	for err = nil; err == nil; {
		_, err = f.Write(data)
	}
	require.ErrorIs(t, err, syscall.ENOSPC)
	var st syscall.Statfs_t
	require.NoError(t, syscall.Statfs(dir, &st))
	require.Less(t, st.Bavail, uint64(600), "free blocks")
	require.Zero(t, st.Ffree, "free inodes")
}

func TestNearlyFullVolume(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 0))
	files := append(it.Random(rng, 400), it.Reg("large", string(it.Bytes(rng, 20<<20))))
	m := memory{}
	root := m.load(t, files...)
	size := int64(20 << 20)
	for ; ; size += 64 << 10 {
		_, err := Build(t.Context(), root, size, memory{})
		if err == nil {
			break
		}
		require.ErrorContains(t, err, "do not fit in a volume of")
	}
	dir, _ := it.Mount(t, m.build(t, root, size))
	it.RequireFiles(t, dir, files)
	var st syscall.Statfs_t
	require.NoError(t, syscall.Statfs(dir, &st))
	require.Less(t, st.Bfree, uint64(32), "a smaller volume would have done")
}

func TestEveryInodeCanBeUsed(t *testing.T) {
	root := newDir()
	for i := range 4096 - firstInode {
		root.Children[fmt.Sprint(i)] = &tree.Inode{Type: tree.FIFO}
	}
	memory{}.build(t, root, MinSize)
	root.Children["more"] = &tree.Inode{Type: tree.FIFO}
	_, err := Build(t.Context(), root, MinSize, memory{})
	require.ErrorContains(t, err, "4088 files taking 1 MiB do not fit in a volume of 16 MiB")
}

func TestHugeDirectory(t *testing.T) {
	root, huge := newDir(), newDir()
	root.Children["huge"] = huge
	for i := range maxLinks + 10 {
		huge.Children[fmt.Sprintf("%040d", i)] = &tree.Inode{Type: tree.Directory}
	}
	image := memory{}.build(t, root, 0)
	dir, unmount := it.Mount(t, image)
	entries, err := os.ReadDir(dir + "/huge")
	require.NoError(t, err)
	require.Len(t, entries, len(huge.Children))
	for i := 0; i < len(entries); i += 23 {
		require.DirExists(t, fmt.Sprintf("%s/huge/%040d", dir, i))
		require.NoError(t, os.Mkdir(fmt.Sprintf("%s/huge/%0200d", dir, i), 0o755))
	}
	unmount()
	it.Fsck(t, image)
	require.Contains(t, it.Run(t, "debugfs", "-R", "htree /huge", image)[:500], "Indirect levels: 1")
}

func TestEqualHashesAcrossLeaves(t *testing.T) {
	n := &node{dir: &directory{}, Inode: newDir()}
	n.parent = n
	for i := range 20 {
		n.dir.entries = append(n.dir.entries, dirent{fmt.Sprintf("%0255d", i), n, 0x1000})
	}
	require.NoError(t, n.measure())
	require.Equal(t, uint32(0x1001), le.Uint32(encodeDir(n)[rootOffset+8:]), "the second leaf continues the hash")
}

func TestLargeSparseFile(t *testing.T) {
	const pieces, stride = 1500, 100 * repo.MaxChunk // too many extents for one level
	m, root := memory{}, newDir()
	file := &tree.Inode{Type: tree.Regular, Perm: 0o644, Size: pieces * stride}
	root.Children["sparse"] = file
	rng := rand.New(rand.NewPCG(3, 0))
	for i := range int64(pieces) {
		c, err := m.Put(it.Bytes(rng, repo.MaxChunk))
		require.NoError(t, err)
		file.Data = append(file.Data, tree.Piece{Offset: i * stride, Chunk: c})
	}
	dir, _ := it.Mount(t, m.build(t, root, 1<<30))
	f, err := os.Open(dir + "/sparse")
	require.NoError(t, err)
	defer f.Close()
	info, err := f.Stat()
	require.NoError(t, err)
	require.Equal(t, file.Size, info.Size())
	got := make([]byte, repo.MaxChunk+1)
	for _, p := range file.Data {
		_, err := f.ReadAt(got, p.Offset)
		require.NoError(t, err)
		require.True(t, bytes.Equal(append(m[p.Chunk], 0), got), "at %d", p.Offset)
	}
}

func TestLargeDenseFile(t *testing.T) {
	m, root := memory{}, newDir()
	file := &tree.Inode{Type: tree.Regular, Size: 5 << 30}
	root.Children["dense"] = file
	for off := int64(0); off < file.Size; off += repo.MaxChunk {
		file.Data = append(file.Data, tree.Piece{Offset: off, Chunk: unwritten})
	}
	for _, size := range []int64{0, 5400 << 20} {
		require.Contains(t, it.Run(t, "debugfs", "-R", "stat /dense", m.build(t, root, size)), "Size: 5368709120")
	}
}

func TestBackupSuperblockRestores(t *testing.T) {
	files := it.Random(rand.New(rand.NewPCG(4, 0)), 200)
	image := buildFiles(t, 600<<20, files...)
	f, err := os.OpenFile(image, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = f.Write(make([]byte, 2*blockSize))
	require.NoError(t, errors.Join(err, f.Close()))
	repair := it.Tool(t, "e2fsck", "-fy", "-B", "4096", "-b", fmt.Sprint(3*groupBlocks), image)
	out, _ := repair.CombinedOutput()
	require.Equal(t, 1, repair.ProcessState.ExitCode(), "%s", out)
	it.Fsck(t, image)
	dir, _ := it.Mount(t, image)
	it.RequireFiles(t, dir, files)
}

func TestMountLeavesNoWork(t *testing.T) {
	image := buildFiles(t, 0, it.Random(rand.New(rand.NewPCG(5, 0)), 500)...)
	groups := it.Run(t, "dumpe2fs", image)
	require.Equal(t, 80, strings.Count(groups, "ITABLE_ZEROED"))
	require.GreaterOrEqual(t, strings.Count(groups, "BLOCK_UNINIT"), 60, "groups that are wholly free")
}

func TestWhatAContainerWouldSee(t *testing.T) {
	far, old, acl := it.Reg("far", ""), it.Reg("old", ""), it.Reg("acl", "")
	far.ModTime, old.ModTime = time.Unix(1<<40, 0), time.Unix(-1<<40, 0)
	full := it.Reg("full", "").WithXattr("user.full", strings.Repeat("x", blockXattrRoom-20))
	empty := it.Reg("empty", "").WithXattr("user.empty", "")
	image := buildFiles(t, MinSize, far, old, full, empty,
		acl.WithXattr(tree.AccessACL, it.ACL(0o777, 7)).WithXattr(tree.DefaultACL, it.ACL(0o777, 7)),
		it.Dir("dir").WithXattr("com.apple.provenance", "x").WithXattr("trusted.overlay.opaque", "y"),
		it.Symlink("link", "dir").WithXattr("user.a", "b"))
	far.ModTime, old.ModTime = time.Unix(maxTime, 0), time.Unix(minTime, 0)
	dir, _ := it.Mount(t, image)
	it.RequireFiles(t, dir, []it.File{far, old, full, empty, acl.WithXattr(tree.AccessACL, it.ACL(0o644, 7)), it.Dir("dir"), it.Symlink("link", "dir")})
}

func TestRefusals(t *testing.T) {
	for want, f := range map[string]it.File{
		`file "/d/f": extended attributes exceed the limit of one 4096-byte block`: it.Reg("d/f", "").WithXattr("user.full", strings.Repeat("x", blockXattrRoom-19)),
		"exceeds the limit of 255 bytes":                                           it.Reg("f", "").WithXattr("user."+strings.Repeat("n", 251), "x"),
		"malformed ACL":                                                            it.Reg("f", "").WithXattr(tree.AccessACL, it.ACL(0, 0)[:20]),
	} {
		_, err := Build(t.Context(), memory{}.load(t, f), 0, memory{})
		require.ErrorContains(t, err, want)
	}
	root, shared := newDir(), &tree.Inode{Type: tree.Regular, Shared: true}
	for i := range maxLinks + 1 {
		root.Children[fmt.Sprint(i)] = shared
	}
	_, err := Build(t.Context(), root, 0, memory{})
	require.ErrorContains(t, err, "65001 hard links exceed")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Build(ctx, newDir(), 0, memory{})
	require.ErrorIs(t, err, context.Canceled)
}

// failing refuses one Put.
type failing struct{ left int }

func (f *failing) Put(data []byte) (*repo.Chunk, error) {
	if f.left--; f.left == -1 {
		return nil, syscall.EIO
	}
	return &repo.Chunk{Size: uint32(len(data))}, nil
}

func TestEveryStoreFailureIsReported(t *testing.T) {
	root := memory{}.load(t, it.Random(rand.New(rand.NewPCG(6, 0)), 300)...)
	for n := 0; ; n++ {
		store := &failing{n}
		_, err := Build(t.Context(), root, 1<<30, store)
		if store.left >= 0 {
			require.NoError(t, err)
			return
		}
		require.ErrorIs(t, err, syscall.EIO)
	}
}

func BenchmarkMillionFiles(b *testing.B) {
	root := newDir()
	data := []tree.Piece{{Chunk: &repo.Chunk{Size: 100}}}
	for d := range 10000 {
		dir := newDir()
		root.Children[fmt.Sprint("package", d)] = dir
		for f := range 100 {
			dir.Children[fmt.Sprint("file", f)] = &tree.Inode{Type: tree.Regular, Size: 100, Data: data}
		}
	}
	for b.Loop() {
		_, err := Build(b.Context(), root, 0, &failing{1 << 30})
		require.NoError(b, err)
	}
}
