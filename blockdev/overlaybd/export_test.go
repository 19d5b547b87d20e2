package overlaybd

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/internal/obd"
	"aenv/repo"
	"aenv/repo/repotest"
)

// disk is a volume and what it should read as.
type disk struct {
	t      *testing.T
	repo   *repo.Repo
	volume repo.Volume
	want   []byte
	rng    *rand.Rand
	source *rand.ChaCha8
}

func newDisk(t *testing.T, size int) *disk {
	return &disk{
		t, repotest.New(t), repo.Volume{Name: repo.RootVolume, Size: int64(size)}, make([]byte, size),
		rand.New(rand.NewPCG(1, 0)), rand.NewChaCha8([32]byte{}),
	}
}

// addLayer scatters data and zeros, at any alignment, in runs and gaps of up to the given sizes.
func (d *disk) addLayer(run, gap int64) {
	w := d.repo.NewWriter(d.t.Context(), repo.WriterOptions{})
	defer w.Close()
	layer := w.NewLayer()
	for off := d.rng.Int64N(gap); off < d.volume.Size; off += d.rng.Int64N(2) * d.rng.Int64N(gap) {
		part := d.want[off:min(off+1+d.rng.Int64N(run), d.volume.Size)]
		if clear(part); d.rng.IntN(4) > 0 {
			_, _ = d.source.Read(part)
		}
		require.NoError(d.t, layer.Write(off, part))
		off += int64(len(part))
	}
	digest, err := layer.Finish()
	require.NoError(d.t, err)
	d.volume.Layers = append(d.volume.Layers, digest)
	d.volume, err = w.Shorten(d.volume)
	require.NoError(d.t, err)
	require.NoError(d.t, w.Flush())
}

func (d *disk) open(layers ...repo.Digest) *repo.Stack {
	stack, err := d.repo.NewReader(d.repo).Volume(d.t.Context(), repo.Volume{Size: d.volume.Size, Layers: layers})
	require.NoError(d.t, err)
	return stack
}

func (d *disk) requireBytes(stack repo.RemoteStack) {
	got := make([]byte, len(d.want))
	require.NoError(d.t, stack.ReadAt(d.t.Context(), got, 0))
	require.True(d.t, bytes.Equal(d.want, got))
}

func openBlob(t *testing.T, blob []byte) *obd.Layer {
	layer, err := obd.Open(t.Context(), obd.FileBlob(bytes.NewReader(blob), int64(len(blob))))
	require.NoError(t, err)
	return layer
}

func TestExport(t *testing.T) {
	d := newDisk(t, 24<<20+123)
	d.addLayer(3<<20, 1<<20)
	d.addLayer(3000, 100_000)
	for _, compression := range []Compression{LZ4, Zstd, None} {
		var first, second bytes.Buffer
		var done, total int64
		require.NoError(t, Export(t.Context(), &first, d.open(d.volume.Layers...), compression, func(a, b int64) { done, total = a, b }))
		require.NoError(t, Export(t.Context(), &second, d.open(d.volume.Layers...), compression, nil))
		require.True(t, bytes.Equal(first.Bytes(), second.Bytes()))
		require.Equal(t, total, done)
		require.Greater(t, total, int64(batchBytes))
		layer := openBlob(t, first.Bytes())
		require.EqualValues(t, 24<<20+512, layer.Size)
		d.requireBytes(obd.Stack{layer})
	}
	require.ErrorContains(t, Export(t.Context(), nil, d.open(), "gzip", nil), "not lz4, zstd or none")

	var empty bytes.Buffer
	require.NoError(t, Export(t.Context(), &empty, d.open(), "", nil))
	require.Empty(t, openBlob(t, empty.Bytes()).Extents)
}

func TestEntryLimit(t *testing.T) {
	d := newDisk(t, 4<<20)
	d.addLayer(1<<20, 1000)
	var bottom bytes.Buffer
	require.NoError(t, Export(t.Context(), &bottom, d.open(d.volume.Layers...), None, nil))
	d.addLayer(3000, 30_000)
	source := layerSource{view: d.open(d.volume.Layers...), own: d.open(d.volume.Layers[1])}
	var counts []int
	for _, limit := range []int64{maxEntries, 300, 10} {
		extents, err := source.plan(t.Context(), limit)
		require.NoError(t, err)
		require.LessOrEqual(t, int64(len(extents)), limit)
		var top bytes.Buffer
		require.NoError(t, source.encode(t.Context(), &top, extents, nil))
		d.requireBytes(obd.Stack{openBlob(t, bottom.Bytes()), openBlob(t, top.Bytes())})
		counts = append(counts, len(extents))
	}
	require.IsDecreasing(t, counts)

	far := newDisk(t, 32<<20)
	far.addLayer(100, 4<<20)
	_, err := layerSource{view: far.open(far.volume.Layers...)}.plan(t.Context(), 3)
	require.ErrorContains(t, err, "too scattered")
}
