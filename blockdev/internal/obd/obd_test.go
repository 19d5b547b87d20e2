package obd

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/internal/lsmt"
	"aenv/blockdev/internal/zfile"
)

func encode(t testing.TB, extents []lsmt.Extent, size int64, data []byte) []byte {
	var out bytes.Buffer
	require.NoError(t, lsmt.Encode(&out, extents, size, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}))
	return out.Bytes()
}

func zipped(t testing.TB, algorithm zfile.Algorithm, data []byte) []byte {
	var out bytes.Buffer
	w := zfile.NewWriter(&out, algorithm)
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return out.Bytes()
}

func tarred(t testing.TB, pax map[string]string, data []byte) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	require.NoError(t, w.WriteHeader(&tar.Header{Name: "overlaybd.commit", Size: int64(len(data)), PAXRecords: pax}))
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return out.Bytes()
}

func wrappings(t testing.TB, layer []byte) [][]byte {
	lz4 := zipped(t, zfile.LZ4, layer)
	return [][]byte{layer, lz4, zipped(t, zfile.Zstd, layer), tarred(t, nil, layer), tarred(t, nil, lz4), tarred(t, map[string]string{"comment": "x"}, lz4)}
}

func open(file []byte) (*Layer, error) {
	return Open(context.Background(), FileBlob(bytes.NewReader(file), int64(len(file))))
}

func TestStackAgainstModel(t *testing.T) {
	const size = 1 << 20
	rng, source := rand.New(rand.NewPCG(1, 0)), rand.NewChaCha8([32]byte{})
	model, hasData := make([]byte, size), make([]byte, size)
	var stack Stack
	for i := range 6 {
		var extents []lsmt.Extent
		var data []byte
		for off := rng.Int64N(40) * lsmt.Sector; off < size; off += rng.Int64N(2) * rng.Int64N(200) * lsmt.Sector {
			e := lsmt.Extent{Offset: off, Length: min((1+rng.Int64N(30))*lsmt.Sector, size-off), FileOffset: lsmt.Zeroed}
			part, mark := model[off:off+e.Length], []byte{0}
			if clear(part); rng.IntN(3) > 0 {
				_, _ = source.Read(part)
				e.FileOffset, data, mark = 0, append(data, part...), []byte{1}
			}
			copy(hasData[off:], bytes.Repeat(mark, len(part)))
			extents, off = append(extents, e), off+e.Length
		}
		layer, err := open(wrappings(t, encode(t, extents, size, data))[i])
		require.NoError(t, err)
		stack = append(stack, layer)
	}
	for range 300 {
		off := rng.IntN(size)
		got := bytes.Repeat([]byte{1}, rng.IntN(min(size-off, 100_000)))
		require.NoError(t, stack.ReadAt(t.Context(), got, int64(off)))
		require.True(t, bytes.Equal(model[off:off+len(got)], got), "%d bytes at %d", len(got), off)
	}
	listed := make([]byte, size)
	for from, to := range stack.Data(0, size) {
		copy(listed[from:], bytes.Repeat([]byte{1}, int(to-from)))
	}
	require.True(t, bytes.Equal(hasData, listed))
	got, err := append(stack, &Layer{}).Size()
	require.NoError(t, err)
	require.EqualValues(t, size, got, "a layer of no size decided")
}

func TestRefusals(t *testing.T) {
	const run = 64 << 10
	extents := []lsmt.Extent{{Length: run}, {Offset: run, Length: run, FileOffset: lsmt.Zeroed}}
	good := encode(t, extents, 2*run, make([]byte, run))
	repeating := bytes.Clone(good)
	binary.LittleEndian.PutUint64(repeating[4096+run+24:], 8) // the second entry gets the data of the first
	wrapped := tarred(t, nil, good)
	for want, file := range map[string][]byte{
		"neither LSMT nor ZFile": nil,
		"nor a tar that starts":  tarred(t, nil, []byte("an ordinary layer")),
		"the tar is truncated":   wrapped[:len(wrapped)/2],
		"tar wrapper":            append([]byte("x"), wrapped[1:]...),
		"wrong magic":            zipped(t, zfile.LZ4, make([]byte, run)),
		"trailer":                good[:len(good)-512],
		"but it holds only":      repeating,
		"limit of 16 TiB":        encode(t, nil, 1<<45, nil),
	} {
		_, err := open(file)
		require.ErrorContains(t, err, want)
		require.True(t, IsFormat(err), want)
	}
}

func FuzzOpen(f *testing.F) {
	for _, file := range wrappings(f, encode(f, []lsmt.Extent{{Offset: 512, Length: 512}}, 4096, make([]byte, 512))) {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		layer, err := open(file)
		if err == nil {
			err = Stack{layer}.ReadAt(t.Context(), make([]byte, 1<<16), 0)
		}
		require.True(t, err == nil || IsFormat(err), "a read left the file: %v", err)
	})
}

func TestNativeLayers(t *testing.T) {
	plain := v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: strings.Repeat("a", 64)}, Size: 1}
	with := func(pairs ...string) v1.Descriptor {
		d := plain
		d.Annotations = map[string]string{}
		for pair := range slices.Chunk(pairs, 2) {
			d.Annotations["containerd.io/snapshot/overlaybd/"+pair[0]] = pair[1]
		}
		return d
	}
	native, typed := with("blob-digest", plain.Digest.String()), plain
	typed.MediaType = "application/vnd.example.overlaybd.layer.v1+zfile"
	for _, c := range []struct {
		layers []v1.Descriptor
		count  int
		err    string
	}{
		{layers: nil},
		{layers: []v1.Descriptor{plain, plain}},
		{layers: []v1.Descriptor{native, typed}, count: 2},
		{layers: []v1.Descriptor{native, with("acceleration-layer", "yes")}, count: 1},
		{layers: []v1.Descriptor{native, plain}, err: "mixes"},
		{layers: []v1.Descriptor{with("blob-digest", "sha256:other")}, err: "only points at"},
		{layers: []v1.Descriptor{with("blob-digest", plain.Digest.String(), "version", "0.1.0-turbo.ociv1")}, err: "Turbo-OCI"},
		{layers: []v1.Descriptor{native, with("fastoci/target-digest", "x")}, err: "Turbo-OCI"},
		{layers: slices.Repeat([]v1.Descriptor{native}, 256), err: "limit of 255"},
	} {
		layers, err := NativeLayers(&v1.Manifest{Layers: c.layers})
		require.Len(t, layers, c.count)
		if c.err == "" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, c.err)
		}
	}
}
