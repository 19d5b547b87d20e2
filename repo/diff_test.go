package repo_test

import (
	"context"
	"iter"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func (s *site) diff(a, b disk) []repo.Difference {
	found, err := s.NewReader(s.Repo).WithRemote(openPatterned).Diff(s.Context(), a.volume, b.volume)
	require.NoError(s, err)
	return found
}

// patterned is a remote layer that repeats one byte between two offsets.
type patterned struct{ from, to int64 }

func openPatterned(_ context.Context, layers []repo.RemoteLayer) (repo.RemoteStack, error) {
	return patterned{layers[0].Size, 50 * layers[0].Size}, nil
}

func (r patterned) ReadAt(_ context.Context, p []byte, off int64) error {
	for i := range int64(len(p)) {
		if p[i] = 0; r.from <= off+i && off+i < r.to {
			p[i] = byte(r.from)
		}
	}
	return nil
}

func (r patterned) Data(from, to int64) iter.Seq2[int64, int64] {
	return func(yield func(int64, int64) bool) {
		if from, to = max(from, r.from), min(to, r.to); from < to {
			yield(from, to)
		}
	}
}

func (s *site) remoteDisk(size int, from int64) disk {
	d := blankDisk(size)
	d.volume.Remote = []repo.RemoteLayer{{Repository: "registry.test/a", Digest: repo.Sum(s.noise(8)).String(), Size: from}}
	require.NoError(s, patterned{from, 50 * from}.ReadAt(s.Context(), d.bytes, 0))
	return d
}

// plainDiff is the definition of a difference, byte by byte.
func plainDiff(a, b []byte) (found []repo.Difference) {
	size := max(len(a), len(b))
	a, b = append(slices.Clone(a), make([]byte, size-len(a))...), append(slices.Clone(b), make([]byte, size-len(b))...)
	for i := range int64(size) {
		if a[i] == b[i] {
			continue
		}
		if n := len(found) - 1; n < 0 || i-found[n].Offset-found[n].Length >= 512 {
			found = append(found, repo.Difference{Offset: i})
		}
		last := &found[len(found)-1]
		last.Length, last.Changed = i+1-last.Offset, last.Changed+1
	}
	return found
}

// randomPatches zero some ranges, and store others again: cut anew, and changed or not.
func (s *site) randomPatches(old []byte) (patches []patch) {
	for at := s.random.IntN(9000); at < len(old); at += s.random.IntN(30000) {
		p := patch{at, slices.Clone(old[at:min(len(old), at+1+s.random.IntN(20000))]), 20 + s.random.IntN(3000)}
		switch s.random.IntN(4) {
		case 0:
			p.data, p.cut = make([]byte, len(p.data)), 0
		case 1:
			p.data = s.noise(len(p.data))
		case 2:
			for i := 0; i < len(p.data); i += 510 + s.random.IntN(6) {
				p.data[i]++
			}
		}
		patches, at = append(patches, p), at+len(p.data)
	}
	return patches
}

func TestDiffAgreesWithTheBytes(t *testing.T) {
	s := newSite(t, 4)
	disks := []disk{blankDisk(200000), blankDisk(150001), s.remoteDisk(200000, 1001), s.remoteDisk(120000, 3003)}
	for i := range 12 {
		below := disks[i]
		disks = append(disks, s.stack("disk", below, nil, s.randomPatches(below.bytes)...))
	}
	short := disks[len(disks)-1]
	short.volume.Size, short.bytes = 70001, short.bytes[:70001]
	disks = append(disks, short)
	for i, a := range disks {
		for j, b := range disks {
			require.Equal(t, plainDiff(a.bytes, b.bytes), s.diff(a, b), "disks %d and %d", i, j)
		}
	}
}

func TestDiffOfMoreThanABatch(t *testing.T) {
	s := newSite(t, 5)
	data := s.noise(9 << 20)
	a := s.stack("a", blankDisk(len(data)), nil, patch{0, data, repo.MaxChunk})
	b := blankDisk(0)
	b.volume.Size = repo.MaxVolume
	require.Equal(t, plainDiff(data, nil), s.diff(a, b))
}

func TestDiffReadsOnlyWhatDigestsLeaveOpen(t *testing.T) {
	s := newSite(t, 6)
	data := s.noise(4 << 20)
	base := s.stack("base", blankDisk(len(data)), nil, patch{0, data, 512})
	s.reads.bytes.Store(0)
	s.usage()
	index := s.reads.bytes.Load()
	data[1<<20]++
	for name, changed := range map[string]disk{
		"in a layer above": s.stack("above", base, nil, patch{1 << 20, data[1<<20:][:512], 512}),
		"in another image": s.stack("beside", blankDisk(len(data)), nil, patch{0, data, 512}),
	} {
		s.reads.bytes.Store(0)
		require.Equal(t, []repo.Difference{{Offset: 1 << 20, Length: 1, Changed: 1}}, s.diff(base, changed), name)
		require.Less(t, s.reads.bytes.Load(), index/3, name)
	}
	s.reads.bytes.Store(0)
	require.Empty(t, s.diff(base, base))
	require.Zero(t, s.reads.bytes.Load())
}
