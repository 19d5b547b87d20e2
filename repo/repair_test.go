package repo_test

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

const wardChunk = 1000

// ward is a repository to damage: a base, a snapshot on it, and an image that
// shares its chunks.
type ward struct {
	*site
	disks                 []disk
	pack, layer, manifest string // the base's
}

func newWard(t *testing.T) *ward {
	w := &ward{site: newSite(t, 7)}
	data := w.noise(600 * wardChunk)
	base := w.stack("base", blankDisk(1<<20), nil, patch{0, data, wardChunk})
	for dir, key := range map[string]*string{"packs": &w.pack, "layers": &w.layer, "manifests": &w.manifest} {
		*key = slices.Collect(maps.Keys(w.objects(dir)))[0]
	}
	w.disks = []disk{
		base, w.stack("child", base, nil, patch{100, w.noise(5000), 4096}),
		w.stack("sibling", blankDisk(1<<20), base.volume.Layers, patch{0, data, wardChunk}, patch{len(data), w.noise(70), 70}),
	}
	return w
}

func (w *ward) copyTo(dst *site, names ...string) {
	for _, name := range names {
		_, err := repo.Copy(w.Context(), dst.Repo, w.Repo, name, nil)
		require.NoError(w, err)
	}
}

func (w *ward) remove(key string) { require.NoError(w, os.Remove(filepath.Join(w.dir, key))) }

// locationPart returns an offset in the location part of the base's last page,
// which is the last chunk of its pack.
func (w *ward) locationPart() int64 {
	data, err := os.ReadFile(filepath.Join(w.dir, w.pack))
	require.NoError(w, err)
	return -12 - 40*int64(binary.LittleEndian.Uint32(data[len(data)-12:])) - 1
}

// misplace changes the last byte of the placement, and gives the object a valid checksum.
func (w *ward) misplace() {
	path := filepath.Join(w.dir, w.layer)
	data, err := os.ReadFile(path)
	require.NoError(w, err)
	data = data[:len(data)-4]
	data[len(data)-1]--
	data = binary.LittleEndian.AppendUint32(data, crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	require.NoError(w, os.WriteFile(path, data, 0o644))
}

var (
	wardNames = []string{"base", "child", "sibling"}
	harms     = []struct {
		name     string
		do       func(w *ward)
		affected []string
		fetched  [2]int64 // least and most
	}{
		{"data", func(w *ward) { w.flip(w.pack, 5000) }, wardNames, [2]int64{wardChunk, wardChunk}},
		{"index part", func(w *ward) { w.flip(w.pack, 8+600*wardChunk+10) }, wardNames, [2]int64{1, 32 << 10}},
		{"location part", func(w *ward) { w.flip(w.pack, w.locationPart()) }, wardNames[:2], [2]int64{}},
		{"pack table", func(w *ward) { w.flip(w.pack, -20) }, []string{}, [2]int64{}},
		{"cut pack", func(w *ward) {
			require.NoError(w, os.Truncate(filepath.Join(w.dir, w.pack), 300*wardChunk))
		}, wardNames, [2]int64{300 * wardChunk, 640 * wardChunk}},
		{"lost pack", func(w *ward) { w.remove(w.pack) }, wardNames, [2]int64{600 * wardChunk, 640 * wardChunk}},
		{"layer", func(w *ward) { w.flip(w.layer, 20) }, wardNames[:2], [2]int64{}},
		{"lost layer", func(w *ward) { w.remove(w.layer) }, wardNames[:2], [2]int64{}},
		{"wrong placement", (*ward).misplace, wardNames[:2], [2]int64{}},
		{"manifest", func(w *ward) { w.flip(w.manifest, 20) }, wardNames[:1], [2]int64{}},
		{"lost manifest", func(w *ward) { w.remove(w.manifest) }, wardNames[:1], [2]int64{}},
	}
)

func TestVerifyThenPullMends(t *testing.T) {
	for _, harm := range harms {
		t.Run(harm.name, func(t *testing.T) {
			w, remote := newWard(t), newSite(t, 0)
			w.copyTo(remote, wardNames...)
			harm.do(w)
			damage := w.verify().Damage
			require.Len(t, damage, 1)
			require.Equal(t, harm.affected, damage[0].Names)
			(&ward{site: remote}).copyTo(w.site, wardNames...)
			w.requireWhole(w.disks...)
		})
	}
}

func TestRepairFetchesOnlyWhatIsLost(t *testing.T) {
	for _, harm := range harms {
		t.Run(harm.name, func(t *testing.T) {
			w, remote := newWard(t), newSite(t, 0)
			w.copyTo(remote, "sibling", "base") // so that it packs differently
			require.NoError(t, remote.DeleteName(t.Context(), "base"))
			names := w.objects("names")
			harm.do(w)
			report, err := w.Repair(t.Context(), remote.Repo, nil, nil)
			require.NoError(t, err)
			require.Empty(t, report.Damage)
			require.Len(t, report.Mended, 1)
			require.Equal(t, harm.affected, report.Mended[0].Names)
			require.GreaterOrEqual(t, report.FetchedBytes, harm.fetched[0])
			require.LessOrEqual(t, report.FetchedBytes, harm.fetched[1])
			require.Equal(t, names, w.objects("names"))
			w.requireWhole(w.disks...)
		})
	}
}

func TestRepairOfDamageBehindDamage(t *testing.T) {
	w, remote := newWard(t), newSite(t, 0)
	w.copyTo(remote, "base")
	w.remove(w.manifest)
	w.remove(w.layer)
	w.flip(w.pack, 5000)
	report, err := w.Repair(t.Context(), remote.Repo, []string{"base"}, nil)
	require.NoError(t, err)
	require.Empty(t, report.Damage)
	require.EqualValues(t, wardChunk, report.FetchedBytes)
	report, err = w.Repair(t.Context(), newSite(t, 0).Repo, []string{"base", "child"}, nil)
	require.NoError(t, err)
	require.Empty(t, report.Damage)
	require.Empty(t, report.Mended)
}

func TestRepairFromOtherLayers(t *testing.T) {
	w, remote := newWard(t), newSite(t, 0)
	data := w.disks[0].bytes
	remote.stack("unrelated", blankDisk(1<<20), nil, patch{77, data[:10*wardChunk], wardChunk})
	for key := range remote.objects("packs") {
		remote.flip(key, 8+4*wardChunk)
	}
	w.flip(w.pack, 8+2*wardChunk)
	w.flip(w.pack, 8+4*wardChunk)
	w.flip(w.pack, 8+500*wardChunk)
	repair := func() *repo.RepairReport {
		report, err := w.Repair(t.Context(), remote.Repo, nil, nil)
		require.NoError(t, err)
		return report
	}

	report := repair()
	require.EqualValues(t, wardChunk, report.FetchedBytes, "one chunk is damaged there too, and one is absent")
	require.Empty(t, report.Mended)
	require.Len(t, report.Damage, 1)
	require.Equal(t, wardNames, report.Damage[0].Names)
	packs := w.objects("packs")
	require.Zero(t, repair().FetchedBytes)
	require.Equal(t, packs, w.objects("packs"), "a repair that can do nothing adds nothing")

	remote.stack("more", blankDisk(1<<20), nil, patch{9, data[:501*wardChunk], wardChunk})
	require.EqualValues(t, 2*wardChunk, repair().FetchedBytes)
	w.requireWhole(w.disks...)
}

func TestRepairReportsWhatTheRemoteLacks(t *testing.T) {
	for _, harm := range harms {
		if harm.name != "lost pack" && harm.name != "layer" && harm.name != "manifest" {
			continue
		}
		w := newWard(t)
		harm.do(w)
		before := w.verify().Damage
		report, err := w.Repair(t.Context(), newSite(t, 0).Repo, nil, nil)
		require.NoError(t, err)
		require.Equal(t, before, report.Damage)
		require.Empty(t, report.Mended)
	}
}

func TestVerifyTakesDigests(t *testing.T) {
	w := newWard(t)
	digest := w.disks[1].manifest.String()
	require.NoError(t, w.DeleteName(t.Context(), "child"))
	require.Equal(t, 2, w.verify(digest).Layers)
	w.flip(w.pack, 5000)
	require.Equal(t, []string{digest}, w.verify(digest).Damage[0].Names)
	_, err := w.Verify(t.Context(), []string{repo.Sum(nil).String()}, nil)
	require.ErrorIs(t, err, repo.ErrNotFound)
	_, err = w.Verify(t.Context(), []string{"sha256:12"}, nil)
	require.ErrorIs(t, err, repo.ErrInvalid)
}

// Between reading the layers and reading their packs, one name is deleted with its
// data and the other's chunks move to a new pack.
func TestVerifyBesideACollector(t *testing.T) {
	s := newSite(t, 8)
	data := s.noise(5000)
	s.stack("kept", blankDisk(1<<20), nil, patch{0, data, 1000})
	s.stack("deleted", blankDisk(1<<20), nil, patch{0, s.noise(5000), 1000})
	other := *s
	var err error
	other.Repo, err = repo.Open(t.Context(), s.reads.Store)
	require.NoError(t, err)
	s.reads.before = sync.OnceFunc(func() {
		old := s.objects("packs")
		require.NoError(t, other.DeleteName(t.Context(), "deleted"))
		other.stack("kept", blankDisk(1<<20), nil, patch{0, data, 1000})
		for key := range old {
			require.NoError(t, os.Remove(filepath.Join(s.dir, key)))
		}
	})
	require.Empty(t, s.verify().Damage)
}
