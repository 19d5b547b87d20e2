package image

import (
	"bytes"
	"context"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/repo"
	"aenv/repo/location"
)

// fixture is a repository in a directory.
type fixture struct {
	*repo.Repo
	t   *testing.T
	dir string
}

func newFixture(t *testing.T) *fixture {
	dir := t.TempDir()
	r, err := location.Init(t.Context(), dir)
	require.NoError(t, err)
	return &fixture{r, t, dir}
}

func (f *fixture) add(source, name string, opts Options) repo.Digest {
	f.t.Helper()
	result, err := Import(f.t.Context(), f.Repo, source, name, opts)
	require.NoError(f.t, err)
	ref, err := f.Resolve(f.t.Context(), name)
	require.NoError(f.t, err)
	require.Equal(f.t, result.Ref.Manifest, ref.Manifest)
	return ref.Manifest
}

// refuse requires an import to fail with all the given words, and to leave no name.
func (f *fixture) refuse(source string, opts Options, words ...string) {
	f.t.Helper()
	_, err := Import(f.t.Context(), f.Repo, source, "refused", opts)
	for _, w := range append(words, source) {
		require.ErrorContains(f.t, err, w)
	}
	_, err = f.Resolve(f.t.Context(), "refused")
	require.ErrorIs(f.t, err, repo.ErrNotFound)
}

func (f *fixture) manifest(d repo.Digest) *repo.Manifest {
	m, err := f.Manifest(f.t.Context(), d)
	require.NoError(f.t, err)
	require.Len(f.t, m.Volumes, 1)
	require.Equal(f.t, repo.RootVolume, m.Volumes[0].Name)
	return m
}

func (f *fixture) export(d repo.Digest) string {
	volume := f.manifest(d).Volumes[0]
	stack, err := f.NewReader(f.Repo).Volume(f.t.Context(), volume)
	require.NoError(f.t, err)
	out, err := os.Create(filepath.Join(f.t.TempDir(), "disk"))
	require.NoError(f.t, err)
	defer out.Close()
	require.NoError(f.t, out.Truncate(volume.Size))
	require.NoError(f.t, stack.Export(f.t.Context(), out, func(int64) {}))
	return out.Name()
}

// check exports a file system and has e2fsck check it.
func (f *fixture) check(d repo.Digest) string {
	disk := f.export(d)
	it.Fsck(f.t, disk)
	return disk
}

func (f *fixture) mount(d repo.Digest) string {
	dir, _ := it.Mount(f.t, f.check(d))
	return dir
}

// stored returns the bytes in all of the repository's files.
func (f *fixture) stored() (total int64) {
	require.NoError(f.t, filepath.Walk(f.dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			total += info.Size()
		}
		return err
	}))
	return total
}

func tempFile(t *testing.T, data []byte) string {
	path := filepath.Join(t.TempDir(), "input")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func compress(t *testing.T, tool string, data []byte) []byte {
	cmd := it.Tool(t, tool, "-1", "-c")
	cmd.Stdin = bytes.NewReader(data)
	out, err := cmd.Output()
	require.NoError(t, err)
	return out
}

func TestTar(t *testing.T) {
	files := it.Random(rand.New(rand.NewPCG(1, 0)), 800)
	archive := it.Tar(t, files...)
	f := newFixture(t)
	var read int64
	digest := f.add("tar:"+tempFile(t, archive), "a", Options{Progress: func(n int64) { read = n }})
	require.EqualValues(t, len(archive), read)
	require.EqualValues(t, 10<<30, f.manifest(digest).Volumes[0].Size)

	stdin, err := os.Open(tempFile(t, archive))
	require.NoError(t, err)
	defer stdin.Close()
	defer func(old *os.File) { os.Stdin = old }(os.Stdin)
	os.Stdin = stdin
	other := newFixture(t)
	other.add("tar:"+tempFile(t, it.Tar(t, files[:400]...)), "b", Options{})
	require.Equal(t, digest, other.add("tar:-", "b", Options{}), "another repository, with a donor")
	it.RequireFiles(t, other.mount(digest), files)
}

// Images stop sharing metadata with those already stored if the layout changes.
func TestLayoutIsFixed(t *testing.T) {
	f := newFixture(t)
	digest := f.add("tar:"+tempFile(t, it.Tar(t, it.Random(rand.New(rand.NewPCG(2, 0)), 600)...)), "a", Options{Size: 32 << 20})
	disk, err := os.ReadFile(f.check(digest))
	require.NoError(t, err)
	require.Equal(t, "sha256:0294bef42b12b0f7c314125ae36957518c013fa7bb5a1cd3556938ca28f20381", repo.Sum(disk).String())
}

func TestCompressedTar(t *testing.T) {
	archive := it.Tar(t, it.Reg("BZh91AY&SY", string(it.Bytes(rand.New(rand.NewPCG(3, 0)), 100000))))
	want := newFixture(t).add("tar:"+tempFile(t, archive), "plain", Options{})
	for _, tool := range []string{"gzip", "zstd", "xz", "bzip2"} {
		t.Run(tool, func(t *testing.T) {
			f, packed := newFixture(t), compress(t, tool, archive)
			require.Equal(t, want, f.add("tar:"+tempFile(t, packed), "a", Options{}))
			members := append(compress(t, tool, archive[:700]), compress(t, tool, archive[700:])...)
			require.Equal(t, want, f.add("tar:"+tempFile(t, members), "a", Options{}))
			for _, zeros := range []int{4, 12, 10240} {
				padded := slices.Concat(members, make([]byte, zeros))
				require.Equal(t, want, f.add("tar:"+tempFile(t, padded), "a", Options{}), "with %d zeros", zeros)
			}

			f.refuse("tar:"+tempFile(t, slices.Concat(packed, make([]byte, 512), []byte("more"))), Options{}, tool)
			f.refuse("tar:"+tempFile(t, slices.Concat(packed[:len(packed)/2], make([]byte, 10240))), Options{})
			f.refuse(tempFile(t, packed), Options{}, "compressed with "+tool, "tar:")
			f.refuse("tar:"+tempFile(t, packed[:len(packed)/2]), Options{}, "truncated")
			f.refuse("tar:"+tempFile(t, packed[:len(packed)-1]), Options{}, tool)
			packed[len(packed)/2] ^= 1
			f.refuse("tar:"+tempFile(t, packed), Options{})
		})
	}
}

func TestSparseFilesFromGNUTar(t *testing.T) {
	if !strings.Contains(it.Run(t, "tar", "--version"), "GNU") {
		t.Skip("SKIPPED: tar is not GNU tar")
	}
	source := t.TempDir()
	file, err := os.Create(source + "/sparse")
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt([]byte("middle"), 50<<20+1)
	require.NoError(t, err)
	require.NoError(t, file.Truncate(100<<20))
	for _, format := range []string{"gnu", "posix"} {
		f, archive := newFixture(t), filepath.Join(t.TempDir(), "a.tar")
		it.Run(t, "tar", "-cSf", archive, "--format", format, "-C", source, ".")
		digest := f.add("tar:"+archive, "a", Options{Size: 16 << 20})
		require.Less(t, f.stored(), int64(16<<10))
		it.Run(t, "cmp", source+"/sparse", f.mount(digest)+"/sparse")
	}
}

func TestEscapedAttributeNames(t *testing.T) {
	// Each is a record's key and value, as GNU tar and bsdtar write them.
	for want, records := range map[string]map[string]string{
		"user.a=b%c":  {"SCHILY.xattr.user.a%3Db%25c": "v"},
		"user.%3D%20": {"SCHILY.xattr.user.%253D%2520": "v"},
		"user.é =":    {"SCHILY.xattr.user.%C3%A9%20%3D": "v", "LIBARCHIVE.xattr.user.%C3%A9%20%3D": "dg"},
		"user.old":    {"LIBARCHIVE.xattr.user.old": "dg=="},
	} {
		f, file := newFixture(t), it.Reg("file", "")
		file.PAXRecords = records
		path := f.mount(f.add("tar:"+tempFile(t, it.Tar(t, file)), "a", Options{Size: 16 << 20})) + "/file"
		text := make([]byte, 100)
		n, err := unix.Listxattr(path, text)
		require.NoError(t, err)
		require.Equal(t, want+"\x00", string(text[:n]))
		n, err = unix.Getxattr(path, want, text)
		require.NoError(t, err)
		require.Equal(t, "v", string(text[:n]))
	}
}

func TestRaw(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 0))
	for _, length := range []int{1, 4097, 65536, 5<<20 + 13} {
		want, sparse := make([]byte, length), tempFile(t, nil)
		file, err := os.OpenFile(sparse, os.O_WRONLY, 0)
		require.NoError(t, err)
		require.NoError(t, file.Truncate(int64(length)))
		for range 20 {
			at := rng.IntN(length)
			_, err := file.WriteAt(want[at:][:copy(want[at:], it.Bytes(rng, rng.IntN(1<<rng.IntN(19))))], int64(at))
			require.NoError(t, err)
		}
		require.NoError(t, file.Close())

		f := newFixture(t)
		digest := f.add(sparse, "a", Options{})
		require.Equal(t, digest, newFixture(t).add(tempFile(t, want), "a", Options{}), "holes change the digest")
		got, err := os.ReadFile(f.export(digest))
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got))
		require.EqualValues(t, 1<<30, f.manifest(f.add(sparse, "a", Options{Size: 1 << 30})).Volumes[0].Size)
	}
}

func TestRawHolesAreNotRead(t *testing.T) {
	path := tempFile(t, []byte("start"))
	require.NoError(t, os.Truncate(path, 1<<40))
	f := newFixture(t)
	digest := f.add(path, "a", Options{Progress: func(n int64) { require.LessOrEqual(t, n, int64(16<<20)) }})
	require.EqualValues(t, 1<<40, f.manifest(digest).Volumes[0].Size)
}

func TestBlockDevice(t *testing.T) {
	if _, err := os.Stat("/dev/loop-control"); err != nil || os.Geteuid() != 0 {
		t.Skip("SKIPPED: a loop device needs root on Linux")
	}
	path := tempFile(t, it.Bytes(rand.New(rand.NewPCG(5, 0)), 1<<20+512))
	device := strings.TrimSpace(it.Run(t, "losetup", "--find", "--show", "--read-only", path))
	defer it.Run(t, "losetup", "--detach", device)
	f := newFixture(t)
	require.Equal(t, f.add(path, "a", Options{}), f.add(device, "b", Options{}))
}

func TestRefusals(t *testing.T) {
	f, archive := newFixture(t), it.Tar(t, it.Reg("etc/passwd", strings.Repeat("x", 5000)))
	whole := tempFile(t, archive)
	f.refuse(whole, Options{}, "import it as tar:"+whole)
	f.refuse(tempFile(t, []byte("QFI\xfb\x00\x00\x00\x03")), Options{}, "qemu-img convert")
	f.refuse(tempFile(t, nil), Options{}, "empty")
	f.refuse(tempFile(t, []byte("disk")), Options{Size: 3}, "less than the image's 4 bytes")
	f.refuse(t.TempDir(), Options{}, "is a directory", "tar:-")
	f.refuse("tar:"+t.TempDir(), Options{}, "is a directory")
	f.refuse(os.DevNull, Options{}, "regular file or a block device")
	f.refuse("missing", Options{}, "no such file")
	f.refuse("zip:file", Options{}, "tar:FILE, oci:DIR")
	f.refuse("tar:", Options{}, "tar:FILE")
	f.refuse("tar:"+tempFile(t, archive[:3000]), Options{}, `entry "/etc/passwd"`, "truncated")
	f.refuse("tar:"+tempFile(t, bytes.Repeat([]byte("text"), 500)), Options{}, "not a tar")
	f.refuse("tar:"+whole, Options{Size: 1 << 20}, "between 16 MiB and 8 TiB")
	f.refuse("tar:"+whole, Options{Platform: "amd64"}, "OS/ARCH")
	_, err := Import(t.Context(), f.Repo, "tar:"+whole, "", Options{})
	require.ErrorIs(t, err, repo.ErrInvalid)
}

func TestCancelledImportKeepsTheName(t *testing.T) {
	f := newFixture(t)
	old := f.add(tempFile(t, []byte("old")), "a", Options{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	source := "tar:" + tempFile(t, it.Tar(t, it.Random(rand.New(rand.NewPCG(6, 0)), 300)...))
	_, err := Import(ctx, f.Repo, source, "a", Options{Progress: func(int64) { cancel() }})
	require.ErrorIs(t, err, context.Canceled)
	ref, err := f.Resolve(t.Context(), "a")
	require.NoError(t, err)
	require.Equal(t, old, ref.Manifest)
}
