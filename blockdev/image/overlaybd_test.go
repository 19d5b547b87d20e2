package image

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/blockdev/overlaybd"
	"aenv/blockdev/registry"
	"aenv/repo"
)

// fixturePath is the base layer of containerd/overlaybd: an empty ext4 of 64 GiB.
const fixturePath = "../../../shared/fixtures/overlaybd/ext4_64"

func readFixture(t *testing.T) []byte {
	blob, err := os.ReadFile(fixturePath)
	if err != nil {
		t.Skipf("SKIPPED: a layer written by upstream overlaybd is not at hand: %v", err)
	}
	require.Equal(t, "c3a417552a6cf9ffa959b541850bab7d7f08f4255425bf8b48c85f7b36b378d9", repo.Sum(blob).Hex())
	return blob
}

// requireFixture hashes each 4 KiB that is not all zeros, after its offset.
func requireFixture(t *testing.T, reader *repo.Reader, v repo.Volume) {
	require.EqualValues(t, 64<<30, v.Size)
	stack, err := reader.Volume(t.Context(), v)
	require.NoError(t, err)
	hash, zeros, buf := sha256.New(), make([]byte, 4096), make([]byte, 1<<20)
	var off int64
	require.NoError(t, stack.Data(t.Context(), func(from, to int64) error {
		for off = max(off, from&^4095); off < to; {
			data := buf[:min(int64(len(buf)), (to+4095)&^4095-off)]
			require.NoError(t, stack.ReadAt(t.Context(), data, off))
			for block := range slices.Chunk(data, 4096) {
				if !bytes.Equal(block, zeros) {
					hash.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(off)), block...))
				}
				off += 4096
			}
		}
		return nil
	}))
	require.Equal(t, "187aa41b45c8c6cfc39bdb65e2fa03098d5e3bc0a4a11ca4616da28dd3d2a92e", hex.EncodeToString(hash.Sum(nil)))
}

func remoteReader(t *testing.T, f *fixture) *repo.Reader {
	remote := overlaybd.NewRemote(registry.Options{}, nil)
	t.Cleanup(func() { remote.Close() })
	return f.NewReader(f.Repo).WithRemote(remote.Open)
}

func TestUpstreamLayer(t *testing.T) {
	readFixture(t)
	f := newFixture(t)
	digest := f.add("overlaybd:"+fixturePath, "a", Options{})
	requireFixture(t, f.NewReader(f.Repo), f.manifest(digest).Volumes[0])
	f.check(digest)
}

func TestOverlaybdFiles(t *testing.T) {
	f, dir := newFixture(t), t.TempDir()
	write := func(name string, data []byte) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	files := []it.File{it.Dir("etc"), it.Reg("etc/big", strings.Repeat("content", 50_000))}
	volume := f.manifest(f.add("tar:"+write("root.tar", it.Tar(t, files...)), "a", Options{Size: 32 << 20})).Volumes[0]
	stack, err := f.NewReader(f.Repo).Volume(t.Context(), volume)
	require.NoError(t, err)
	var layer bytes.Buffer
	require.NoError(t, overlaybd.Export(t.Context(), &layer, stack, overlaybd.LZ4, nil))
	good := write("good", layer.Bytes())

	digest := f.add("overlaybd:"+good, "b", Options{Size: 1 << 30})
	require.EqualValues(t, 1<<30, f.manifest(digest).Volumes[0].Size)
	again, err := Import(t.Context(), f.Repo, "overlaybd:"+good, "c", Options{})
	require.NoError(t, err)
	require.Zero(t, again.Stats.NewBytes, "no donor was used")

	damaged := bytes.Clone(layer.Bytes())
	damaged[len(damaged)/2] ^= 1
	f.refuse("overlaybd:"+good+","+write("damaged", damaged), Options{}, "damaged: ", "not a valid ZFile")
	f.refuse("overlaybd:"+write("cut", damaged[:len(damaged)/3])+","+good, Options{}, "cut: ", "truncated")
	f.refuse("overlaybd:"+dir+"/root.tar", Options{}, "not an overlaybd layer")
	f.refuse("overlaybd:"+good+",", Options{}, "name is empty")
	f.refuse("overlaybd:"+dir, Options{}, "not a regular file")
	f.refuse("overlaybd:"+strings.Repeat(good+",", 255)+good, Options{}, "limit of 255")
	f.refuse("overlaybd:"+good, Options{Size: 1 << 20}, "less than the image's")
	f.refuse(good, Options{}, "import it as overlaybd:")
	it.RequireFiles(t, f.mount(digest), files)
}
