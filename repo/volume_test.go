package repo

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

type sliceWriter []byte

func (s sliceWriter) WriteAt(p []byte, off int64) (int, error) { return copy(s[off:], p), nil }

// counting returns the repository with a count of its requests.
func counting(s memStore) (*Repo, *atomic.Int64) {
	var requests atomic.Int64
	return s.through(func(_ context.Context, _, _ string, do func() error) error {
		requests.Add(1)
		return do()
	}), &requests
}

// scribble writes a layer of unaligned data and zeros, and the same into model.
func scribble(t *testing.T, w *Writer, random *rand.Rand, model []byte, bottom bool) Digest {
	l := w.NewLayer()
	l.Bottom = bottom
	stride := []int{600, 9000, 200_000}[random.IntN(3)]
	for off := random.IntN(stride); off < len(model); off += random.IntN(stride) {
		part := model[off:min(len(model), off+1+random.IntN(stride))]
		if clear(part); random.IntN(4) > 0 {
			copy(part, noise(byte(random.IntN(256)), 1+random.IntN(len(part))))
		}
		require.NoError(t, l.Write(int64(off), part))
		off += len(part)
	}
	return must(l.Finish())
}

func TestStackEqualsAByteSlice(t *testing.T) {
	for seed := range uint64(3) {
		r, s := newMemRepo(t)
		random := rand.New(rand.NewPCG(seed, 0))
		model := make([]byte, 1<<20+17)
		v := Volume{Name: RootVolume, Size: int64(len(model))}
		for generation := range 30 {
			w := r.NewWriter(t.Context(), WriterOptions{})
			v.Layers = append(v.Layers, scribble(t, w, random, model, generation == 0))
			require.NoError(t, w.Flush())
			deep, before := len(v.Layers) > maxDepth, s.bytes("packs/")
			v = must(w.Shorten(v))
			must(w.Commit(&Manifest{Volumes: []Volume{v}}))
			w.Close()
			require.LessOrEqual(t, len(v.Layers), maxDepth)
			if deep {
				require.Less(t, s.bytes("packs/")-before, len(model)/4, "shortening copies no data")
			}

			stack := must(r.NewReader(r).Volume(t.Context(), v))
			exported := make(sliceWriter, len(model))
			require.NoError(t, stack.Export(t.Context(), exported, nil))
			require.True(t, bytes.Equal(model, exported), "seed %d, generation %d", seed, generation)
			for range 10 {
				off := random.IntN(len(model))
				got := bytes.Repeat([]byte{0xff}, random.IntN(min(100_000, len(model)-off)+1))
				require.NoError(t, stack.ReadAt(t.Context(), got, int64(off)))
				require.True(t, bytes.Equal(model[off:off+len(got)], got), "seed %d, generation %d, offset %d", seed, generation, off)
			}
		}
	}
}

func TestAMillionExtentsInATerabyteAreReadLazily(t *testing.T) {
	const extents, stride = 1_000_000, 1 << 20
	r, s := newMemRepo(t)
	w := r.NewWriter(t.Context(), WriterOptions{})
	defer w.Close()
	chunks := make([]*Chunk, 5000)
	for i := range chunks {
		chunks[i] = must(w.Put(le.AppendUint64(nil, uint64(i))))
	}
	l := w.NewLayer()
	for i := range int64(extents) {
		if err := l.Add(Extent{Offset: i * stride, Length: 8, Chunk: chunks[i%5000]}); err != nil {
			t.Fatal(err)
		}
	}
	v := Volume{Name: RootVolume, Size: 1 << 40, Layers: []Digest{must(l.Finish())}}
	must(w.Commit(&Manifest{Volumes: []Volume{v}}))
	require.Less(t, s.bytes("layers/"), 512<<10)

	counted, requests := counting(s)
	got := make([]byte, 8)
	require.NoError(t, must(counted.NewReader(counted).Volume(t.Context(), v)).ReadAt(t.Context(), got, 987_654*stride))
	require.EqualValues(t, 2654, le.Uint64(got))
	require.EqualValues(t, 3, requests.Load(), "the layer, one page and one chunk")
}

func TestNearlyEqualVolumesShareDataAndIndexPages(t *testing.T) {
	r, s := newMemRepo(t)
	var data []byte
	for i := range 6000 {
		data = append(append(data, noise(1, 8)...), le.AppendUint64(nil, uint64(i))...)
		data = append(data, make([]byte, 2*blockSize-16)...)
	}
	mustPublish(t, r, "first", data)
	index := s.bytes("")
	shifted := slices.Concat(data[:MaxChunk], noise(2, blockSize), make([]byte, blockSize), data[MaxChunk:])
	mustPublish(t, r, "second", shifted)
	require.Less(t, s.bytes("")-index, index/10)
	requireContents(t, r, "second", shifted)
}

func TestADonorTooLargeToLearnIsFollowed(t *testing.T) {
	r, _ := newMemRepo(t)
	data := noise(1, 8<<20)
	mustPublish(t, r, "disk", data)
	w := r.NewWriter(t.Context(), WriterOptions{})
	defer w.Close()
	w.known.room = 1 - maxBorrowed
	require.NoError(t, w.Borrow("disk"))
	data[5<<20]++
	require.NoError(t, w.NewLayer().Write(0, data))
	require.EqualValues(t, MaxChunk, w.Stats().NewBytes)
}

func TestWriterRefusesWhatCannotBeStored(t *testing.T) {
	r, s := newMemRepo(t)
	w := r.NewWriter(t.Context(), WriterOptions{})
	defer w.Close()
	_, err := w.Put(make([]byte, MaxChunk+1))
	require.ErrorIs(t, err, ErrInvalid)
	l, c := w.NewLayer(), must(w.Put([]byte("12345")))
	require.NoError(t, l.Add(Extent{Offset: 10, Length: 5, Chunk: c}))
	for _, e := range []Extent{{Offset: 14, Length: 1}, {Offset: 20}, {Offset: MaxVolume, Length: 1}, {Offset: 20, Length: 5, Chunk: c, Skip: 1}} {
		require.ErrorIs(t, l.Add(e), ErrInvalid, "%+v", e)
	}
	for _, volumes := range [][]Volume{nil, {{Name: "../x"}}, {{Name: "a"}, {Name: "a"}}, {{Name: "a", Size: -1}}, {{Name: "a", Layers: make([]Digest, 256)}}} {
		_, err = w.Commit(&Manifest{Volumes: volumes})
		require.ErrorIs(t, err, ErrInvalid, "%+v", volumes)
	}
	_, err = w.Commit(&Manifest{Volumes: []Volume{{Name: "a", Layers: []Digest{{1}}}}})
	require.ErrorIs(t, err, ErrCorrupt)
	require.Empty(t, s.keys("manifests/"))
}

// Every stored byte is tried, with one bit of it flipped.
func TestNoFlippedBitGivesWrongBytes(t *testing.T) {
	r, s := newMemRepo(t)
	data := slices.Concat(noise(1, 100), make([]byte, 2*blockSize-100), bytes.Repeat([]byte("compressible "), 300))
	mustPublish(t, r, "a", data)
	for _, key := range slices.Concat(s.keys("packs/"), s.keys("layers/"), s.keys("manifests/")) {
		stored := s.objects[key].data
		for i := range stored {
			stored[i] ^= 1 << (i % 8)
			if got, err := contents(t.Context(), r, "a"); err != nil {
				require.ErrorIs(t, err, ErrCorrupt)
				require.ErrorContains(t, err, key)
			} else {
				require.Equal(t, data, got, "%s, byte %d", key, i)
			}
			report := must(r.Verify(t.Context(), nil, nil))
			require.Len(t, report.Damage, 1, "%s, byte %d", key, i)
			require.Equal(t, key, report.Damage[0].Key)
			stored[i] ^= 1 << (i % 8)
		}
	}
}

func TestCopyMovesOnlyWhatIsLackingAndResumes(t *testing.T) {
	src, _ := newMemRepo(t)
	dst, s := newMemRepo(t)
	data := noise(1, 40<<20)
	mustPublish(t, src, "a", data)

	var packs atomic.Int64
	_, err := Copy(t.Context(), s.through(func(_ context.Context, op, key string, do func() error) error {
		if op == "put" && parseKey(key).kind == "pack" && packs.Add(1) > 1 {
			return errCrashed
		}
		return do()
	}), src, "a", nil)
	require.ErrorIs(t, err, errCrashed)
	_, err = dst.Resolve(t.Context(), "a")
	require.ErrorIs(t, err, ErrNotFound)
	arrived := s.bytes("packs/")
	require.Positive(t, arrived)
	require.InDelta(t, len(data)-arrived, must(Copy(t.Context(), dst, src, "a", nil)).MovedBytes, MaxChunk)
	require.Empty(t, s.keys(uploadsDir))

	again := must(Copy(t.Context(), dst, src, "a", nil))
	require.Zero(t, again.MovedBytes)
	require.EqualValues(t, 1, again.Ref.Generation)

	data[7<<20]++
	ref := mustPublish(t, src, "b", data)
	moved := must(Copy(t.Context(), dst, src, "b", nil))
	require.EqualValues(t, MaxChunk, moved.MovedBytes)
	require.Equal(t, ref.Manifest, moved.Ref.Manifest)
	requireContents(t, dst, "b", data)
}
