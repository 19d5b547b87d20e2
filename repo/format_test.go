package repo

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// golden returns a repository as format 1 wrote it, from writeSample and goldenRef.
// It must stay readable, so it is never written again; a new format gets a new file.
func golden() memStore {
	s := newMemStore()
	archive := tar.NewReader(bytes.NewReader(must(os.ReadFile("testdata/format1.tar"))))
	for {
		header, err := archive.Next()
		if err == io.EOF {
			return s
		}
		s.objects[must(header, err).Name] = memObject{data: must(io.ReadAll(archive))}
	}
}

func goldenObjects(dir string) (objects [][]byte) {
	s := golden()
	for _, key := range s.keys(dir) {
		objects = append(objects, s.objects[key].data)
	}
	if len(objects) == 0 {
		panic("no golden " + dir)
	}
	return objects
}

// writeSample stores one of everything, and returns the manifest and the root disk.
func writeSample(t testing.TB, r *Repo) (Digest, []byte) {
	w := r.NewWriter(t.Context(), WriterOptions{})
	defer w.Close()
	disk := make([]byte, 2<<20)
	write := func(l *LayerWriter, off int, data []byte) {
		copy(disk[off:], data)
		require.NoError(t, l.Write(int64(off), data))
	}
	base, top := w.NewLayer(), w.NewLayer()
	base.Bottom = true
	write(base, 0, bytes.Repeat([]byte("compressible "), 6000))
	for i := range 400 { // several pages, and chunks that repeat
		write(base, 100_000+i*1000, fmt.Appendf(nil, "file %d", i%350))
	}
	write(top, 5, noise(1, 200))
	write(top, blockSize, make([]byte, blockSize))
	copy(disk[1<<20:], "part")
	require.NoError(t, top.Add(Extent{Offset: 1 << 20, Length: 4, Chunk: must(w.Put([]byte("a part of it"))), Skip: 2}))
	return must(w.Commit(&Manifest{
		Parent:      Sum([]byte("parent")),
		Volumes:     []Volume{{Name: RootVolume, Size: int64(len(disk)), Layers: []Digest{must(base.Finish()), must(top.Finish())}}, {Name: MemoryVolume, Size: 1 << 30}},
		Image:       &Image{Source: "tar", Architecture: "amd64", Env: []string{"A=b"}, User: "user", WorkDir: "/w", Entrypoint: []string{"e"}, Cmd: []string{"c"}},
		Machine:     &Machine{Runtime: "qemu", Version: "7.2", Model: "microvm", CPU: "cpu", CPUs: 2, MemoryMiB: 1024, Kernel: "6.12", Guest: "0.6.4", Flushed: true},
		Annotations: map[string]string{"key": "value"},
	})), disk
}

var goldenRef = Ref{Name: "Team/task:v1", Labels: map[string]string{"key": "value"}, Expires: time.Date(2999, 1, 1, 0, 0, 0, 0, time.UTC)}

func TestGoldenRepository(t *testing.T) {
	golden := must(Open(t.Context(), golden()))
	fresh, _ := newMemRepo(t)
	manifest, disk := writeSample(t, fresh)

	require.Equal(t, []string{goldenRef.Name}, listNames(t, golden, "", ""))
	ref := must(golden.Resolve(t.Context(), goldenRef.Name))
	require.Equal(t, goldenRef.Labels, ref.Labels)
	require.Equal(t, goldenRef.Expires, ref.Expires)
	requireContents(t, golden, goldenRef.Name, disk)
	require.Empty(t, must(golden.Verify(t.Context(), nil, nil)).Damage)
	require.Equal(t, ref.Manifest, manifest, "equal input must still give the same indexes and manifest")

	// Encoders give back the very bytes, placements and packs included.
	for _, data := range goldenObjects("layers") {
		require.Equal(t, data, must(decodeLayer(data)).encode())
	}
	for _, data := range goldenObjects("packs") {
		rebuilt := newPackBuilder(PackID{}, nil)
		for _, c := range must(checkPackBytes(PackID{}, data)) {
			rebuilt.add(&c, data[c.Offset:][:c.Stored])
		}
		require.Equal(t, data, rebuilt.finish())
	}
}

func TestManifestsOfOtherReleases(t *testing.T) {
	r, s := newMemRepo(t)
	put := func(text string) Digest {
		require.NoError(t, s.Put(t.Context(), manifestKey(Sum([]byte(text))), []byte(text)))
		return Sum([]byte(text))
	}
	_, err := r.Manifest(t.Context(), put(`{"version":2,"volumes":"another shape"}`))
	require.ErrorIs(t, err, ErrVersion)
	_, err = r.Manifest(t.Context(), put(`{"version":1,"pad":"`+string(bytes.Repeat([]byte("x"), maxManifest))+`"}`))
	require.ErrorContains(t, err, "larger than the limit")

	// A field that this release does not know survives a copy.
	newer := put(`{"version":1,"volumes":[{"name":"rootfs","size":1}],"later":true}`)
	must(r.SetName(t.Context(), Ref{Name: "a", Manifest: newer}))
	dst, _ := newMemRepo(t)
	require.Equal(t, newer, must(Copy(t.Context(), dst, r, "a", nil)).Ref.Manifest)
}

func TestAChunkCannotInflatePastItsSize(t *testing.T) {
	bomb := encoder().EncodeAll(make([]byte, 64<<20), nil)
	_, err := DecodeChunk(Chunk{Size: MaxChunk}, bomb)
	require.ErrorContains(t, err, "does not decompress")
}

func FuzzLayer(f *testing.F) {
	for _, data := range goldenObjects("layers") {
		f.Add(data[:len(data)-4])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		l, err := decodeLayer(le.AppendUint32(slices.Clone(data), checksum(data)))
		if err != nil {
			return
		}
		var end int64
		for _, p := range l.pages {
			require.True(t, end <= p.start && p.start < p.end && p.end <= MaxVolume && p.index.Stored <= MaxChunk)
			end = p.end
		}
	})
}

func FuzzPage(f *testing.F) {
	c := &Chunk{Size: 100, Offset: 8, Stored: 50}
	index, chunks := encodeIndex([]Extent{{Length: 9, Chunk: c, Skip: 3}, {Offset: 20, Length: 1 << 30}})
	f.Add(index, encodeLocations(chunks))
	f.Fuzz(func(t *testing.T, index, locations []byte) {
		p, err := decodeIndex(index)
		if err != nil || p.decodeLocations(locations) != nil {
			return
		}
		var end int64
		for _, e := range p.extents {
			require.True(t, end <= e.Offset && e.Length > 0 && e.End() <= MaxVolume)
			require.True(t, e.Chunk == nil || e.Skip+e.Length <= int64(e.Chunk.Size) && e.Chunk.Stored <= e.Chunk.Size)
			end = e.End()
		}
	})
}

func FuzzPack(f *testing.F) {
	small := newPackBuilder(PackID{}, nil)
	small.add(&Chunk{Digest: Sum(zeroBlock[:]), Size: blockSize}, encodeChunk(zeroBlock[:], nil))
	f.Add(small.finish())
	f.Fuzz(func(t *testing.T, data []byte) {
		table, _ := checkPackBytes(PackID{}, data)
		for _, c := range table {
			require.Equal(t, c.Digest, Sum(must(DecodeChunk(c, data[c.Offset:][:c.Stored]))))
		}
	})
}

func FuzzRecords(f *testing.F) {
	f.Add(goldenObjects("manifests")[0], nameKey(goldenRef.Name, 7))
	f.Fuzz(func(t *testing.T, data []byte, key string) {
		r, s := newMemRepo(t)
		require.NoError(t, s.Put(t.Context(), manifestKey(Sum(data)), data))
		require.NoError(t, s.Put(t.Context(), nameKey("a", 1), data))
		if _, err := r.Manifest(t.Context(), Sum(data)); err != nil {
			require.True(t, unusable(err), err)
		}
		if _, err := r.Resolve(t.Context(), "a"); err != nil {
			require.True(t, unusable(err), err)
		}
		if name, generation, ok := parseNameKey(key); ok {
			require.Equal(t, key, nameKey(name, generation))
		}
	})
}
