package staging

import (
	"context"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/stretchr/testify/require"

	"aenv/repo"
)

// wholeStore stands for a cache that has everything.
type wholeStore struct{ *repo.Repo }

func (wholeStore) Chunks(context.Context, repo.Volume, int64, int64) []repo.Chunk { return nil }

func (s wholeStore) Chunk(ctx context.Context, c repo.Chunk) []byte {
	if plain, err := s.ReadChunks(ctx, []repo.Chunk{c}); err == nil {
		return plain[0]
	}
	return nil
}

func TestPagesFromASmallStockCommitAsTheyAre(t *testing.T) {
	n, rng := newNode(t), rand.New(rand.NewPCG(1, 0))
	n.area.cfg.Cached = wholeStore{n.repo}
	stock := randomPages(1, 0, 128)
	stock[5*pageSize] = make([]byte, pageSize)
	var staged int64
	for range 6 {
		r := n.boot()
		for range 4 {
			p, name := pages{}, newID()
			for range 1 + rng.IntN(5) {
				from, to := rng.Int64N(2)*rng.Int64N(32), rng.Int64N(900)
				for i := range 1 + rng.Int64N(96) {
					p[(to+i)*pageSize] = stock[(from+i)*pageSize]
				}
			}
			staged += int64(len(p)) * pageSize
			if n.seal(r, name, false, p); rng.IntN(3) > 0 {
				n.commit(name, r.want)
			}
		}
	}
	require.Less(t, n.uploaded.Load(), staged/2)
}

func TestEqualSumsAreNotEnough(t *testing.T) {
	own, other := randomPages(1, 0, 1), randomPages(2, 0, 1)[0]
	sum := sumOf(other)
	u := &upload{files: []File{own}, pages: map[uint64]page{sum: {}}}
	require.Zero(t, u.match(repo.Chunk{}, other))
	u.pages[sum] = page{chunk: new(repo.Chunk)}
	_, found := u.stored(sum, pageSize, other)
	require.False(t, found)
}

func TestAFilesShortLastChunkServesItsPage(t *testing.T) {
	n := newNode(t)
	w := n.repo.NewWriter(t.Context(), repo.WriterOptions{})
	defer w.Close()
	data := slices.Concat([]byte("the end"), make([]byte, pageSize-7))
	c, err := w.Put(data[:7])
	require.NoError(t, err)
	require.NoError(t, w.Flush())
	u := &upload{files: []File{pages{pageSize: data}}, volume: repo.Volume{Size: 2 * pageSize}}
	require.NoError(t, u.scan(t.Context(), newPacer(nil)))
	require.Equal(t, 1, u.match(*c, data[:7]))
	require.NoError(t, u.write(t.Context(), w, newPacer(nil)))
	require.NoError(t, w.Flush())
	got := make([]byte, pageSize)
	require.NoError(t, n.volume(&repo.Manifest{Volumes: []repo.Volume{u.volume}}).ReadAt(t.Context(), got, pageSize))
	require.Equal(t, data, got)
}

func TestFreedPagesAreLeftOutAndReported(t *testing.T) {
	n := newNode(t)
	var free []uint32
	n.area.cfg.Unused = func(_ *Layer, of repo.Machine) *roaring.Bitmap {
		require.EqualValues(t, 77, of.KernelInfo, "it is inherited")
		return roaring.BitmapOf(free...)
	}
	r := &run{n.area.FromManifest(repo.Digest{}, &repo.Manifest{
		Volumes: []repo.Volume{{Name: repo.MemoryVolume, Size: volumeSize}}, Machine: &repo.Machine{KernelInfo: 77},
	}), pages{}}
	seal := func(name string, p pages) {
		_, err := r.Begin(t.Context(), name, 0)
		require.NoError(t, err)
		machine := repo.Machine{Runtime: "qemu", CPUs: 1, MemoryMiB: volumeSize >> 20}
		require.NoError(t, r.Seal(name, Seal{Machine: machine, DropUnused: true}, func(dir string) ([]Delta, error) {
			path := filepath.Join(dir, "memory")
			return []Delta{{Volume: repo.MemoryVolume, File: p, Path: path}}, os.WriteFile(path, p.encode(), 0o600)
		}))
	}
	want, second := randomPages(1, 0, 4), randomPages(2, 0, 600)
	seal("first", maps.Clone(want))
	n.commit("first", want)

	seal("second", second)
	free = []uint32{1, 2, 17, 255, 256, 599}
	require.Equal(t, free, r.Unsettled().ToArray())
	for off, data := range second {
		if !slices.Contains(free, uint32(off/pageSize)) {
			want[off] = data
		}
	}
	reported := free
	free = []uint32{5} // a second opinion comes too late
	n.commit("second", want)
	require.Equal(t, reported, r.Unsettled().ToArray())
}

func TestACommitWaitsABoundedTimeForASiblingWithTheSameData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := func(image byte, first uint64) []*upload {
			u := &upload{image: repo.Digest{image}, pages: map[uint64]page{}}
			for sum := range uint64(100 * sampleEvery) {
				u.pages[first+sum] = page{}
			}
			return []*upload{u}
		}
		l := newLender()
		waits := func(disks []*upload) time.Duration {
			start := time.Now()
			l.takeOff(t.Context(), disks)()
			return time.Since(start)
		}
		landed := sync.OnceFunc(l.takeOff(t.Context(), disk(1, 0)))
		require.Zero(t, waits(disk(2, 0)), "another image")
		require.Zero(t, waits(disk(1, 90*sampleEvery)), "little in common")
		require.Equal(t, 100*waitPerSample, waits(disk(1, 0)))
		time.AfterFunc(time.Millisecond, landed)
		require.Equal(t, time.Millisecond, waits(disk(1, 0)))
	})
}
