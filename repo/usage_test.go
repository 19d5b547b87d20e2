package repo_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func (s *site) usage(names ...string) *repo.Usage {
	usage, err := s.Usage(s.Context(), names)
	require.NoError(s, err)
	return usage
}

func (s *site) content() int64 { return s.bytesIn("packs", "layers", "manifests") }

// Each figure is checked against how much the directory grew.
func TestUsageMatchesTheStore(t *testing.T) {
	s := newSite(t, 1)
	data := s.noise(1 << 20)
	base := s.stack("base", blankDisk(4<<20), nil, patch{0, data, 1000})
	ofBase := s.content()
	child := s.stack("child", base, nil, patch{500, make([]byte, 3000), 0}, patch{1<<20 - 100, s.noise(50100), 4096})
	ofChild := s.content() - ofBase
	s.stack("grandchild", child, nil, patch{0, s.noise(2000), 4096})
	ofGrandchild := s.content() - ofBase - ofChild
	other := s.stack("other", blankDisk(1<<20), nil, patch{0, s.noise(9000), 4096})
	s.tag("twin", other)
	ofOther := s.content() - ofBase - ofChild - ofGrandchild

	all := s.usage()
	require.Equal(t, s.bytesIn(""), all.StoreBytes)
	require.Zero(t, all.UnneededBytes)
	require.Equal(t, s.content(), all.Total.StoredBytes)
	require.Equal(t, s.content(), all.Total.FreedBytes)
	manifest := func(d disk) int64 {
		return s.objects("manifests")["manifests/"+d.manifest.Hex()[:3]+"/"+d.manifest.Hex()]
	}
	got := map[string]repo.Space{}
	for _, n := range all.Names {
		got[n.Name] = n.Space
	}
	space := func(size, data, stored, freed int64) repo.Space {
		return repo.Space{Size: size, DataBytes: data, StoredBytes: stored, FreedBytes: freed}
	}
	require.Equal(t, map[string]repo.Space{
		"base":       space(4<<20, 1<<20, ofBase, manifest(base)),
		"child":      space(4<<20, 1<<20-3000+50000, ofBase-manifest(base)+ofChild, manifest(child)),
		"grandchild": space(4<<20, 1<<20-1500+50000, ofBase-manifest(base)+ofChild-manifest(child)+ofGrandchild, ofGrandchild),
		"other":      space(1<<20, 9000, ofOther, 0),
		"twin":       space(1<<20, 9000, ofOther, 0),
	}, got)

	require.Equal(t, ofOther, s.usage("other", "twin", "twin:default").Total.FreedBytes)
	both := s.usage("child", "grandchild")
	require.Equal(t, ofChild+ofGrandchild, both.Total.FreedBytes)
	require.NoError(t, s.DeleteName(t.Context(), "child"))
	require.NoError(t, s.DeleteName(t.Context(), "grandchild"))
	require.Equal(t, both.Total.FreedBytes, s.usage("base").UnneededBytes)

	_, err := s.Usage(t.Context(), []string{"child"})
	require.ErrorIs(t, err, repo.ErrNotFound)
}

func TestUsageOfImagesThatShareChunks(t *testing.T) {
	s := newSite(t, 2)
	data := s.noise(1 << 20)
	base := s.stack("base", blankDisk(2<<20), nil, patch{0, data, 256})
	s.reads.bytes.Store(0)
	s.usage()
	ofOne := s.reads.bytes.Load()
	require.Less(t, ofOne, int64(len(data)/4), "only indexes are read")

	const images = 12
	for i := range images {
		s.stack(fmt.Sprint("task", i), blankDisk(2<<20), base.volume.Layers, patch{0, data, 256}, patch{1 << 20, s.noise(5000), 5000})
	}
	s.reads.bytes.Store(0)
	usage := s.usage()
	require.Less(t, s.reads.bytes.Load(), images*ofOne/3, "shared pages are read once")
	require.Equal(t, s.content(), usage.Total.StoredBytes)

	var freed int64
	for i := range images {
		name := fmt.Sprint("task", i)
		own := s.usage(name).Names[0]
		require.Greater(t, own.StoredBytes, int64(len(data)))
		require.Greater(t, own.FreedBytes, int64(5000))
		require.NoError(t, s.DeleteName(t.Context(), name))
		freed += own.FreedBytes
		require.Equal(t, freed, s.usage().UnneededBytes)
	}
}

func TestUsageNamesWhatItCannotRead(t *testing.T) {
	s := newSite(t, 3)
	require.Empty(t, s.usage().Names)
	s.stack("base", blankDisk(1<<20), nil, patch{0, s.noise(100), 100})
	for key := range s.objects("layers") {
		s.flip(key, 10)
		_, err := s.Usage(t.Context(), nil)
		require.ErrorIs(t, err, repo.ErrCorrupt)
		require.ErrorContains(t, err, "base: "+key)
	}
}
