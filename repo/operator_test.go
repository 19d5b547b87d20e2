package repo_test

import (
	"context"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/posixfs"
)

// site is a repository in a directory, with a count of what is read from its packs.
type site struct {
	*testing.T
	*repo.Repo
	dir    string
	reads  *packReads
	random *rand.Rand
}

type packReads struct {
	store.Store
	bytes  atomic.Int64
	before func() // if set, runs before each read
}

func (p *packReads) Get(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if p.before != nil && strings.HasPrefix(key, "packs/") {
		p.before()
	}
	data, err := p.Store.Get(ctx, key, offset, length)
	if strings.HasPrefix(key, "packs/") {
		p.bytes.Add(int64(len(data)))
	}
	return data, err
}

func newSite(t *testing.T, seed uint64) *site {
	s := &site{T: t, dir: t.TempDir(), random: rand.New(rand.NewPCG(seed, 1))}
	files, err := posixfs.Open(s.dir)
	require.NoError(t, err)
	s.reads = &packReads{Store: files}
	s.Repo, err = repo.Init(t.Context(), s.reads)
	require.NoError(t, err)
	return s
}

func (s *site) noise(n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte(s.random.Uint32())
	}
	return data
}

// patch is data at an offset. It is stored in chunks of cut bytes, or as one zero
// extent if cut is 0.
type patch struct {
	offset int
	data   []byte
	cut    int
}

// disk is a stored volume beside the bytes that it should hold.
type disk struct {
	volume   repo.Volume
	bytes    []byte
	manifest repo.Digest
}

func blankDisk(size int) disk {
	return disk{volume: repo.Volume{Name: repo.RootVolume, Size: int64(size)}, bytes: make([]byte, size)}
}

// stack names a disk that has one more layer than below, sharing the chunks of donors.
func (s *site) stack(name string, below disk, donors []repo.Digest, patches ...patch) disk {
	w := s.NewWriter(s.Context(), repo.WriterOptions{})
	defer w.Close()
	require.NoError(s, w.Learn(donors...))
	d := disk{volume: below.volume, bytes: append([]byte(nil), below.bytes...)}
	layer := w.NewLayer()
	for _, p := range patches {
		copy(d.bytes[p.offset:], p.data)
		if p.cut == 0 {
			require.NoError(s, layer.Add(repo.Extent{Offset: int64(p.offset), Length: int64(len(p.data))}))
			continue
		}
		for at := 0; at < len(p.data); at += p.cut {
			c, err := w.Put(p.data[at:min(len(p.data), at+p.cut)])
			require.NoError(s, err)
			require.NoError(s, layer.Add(repo.Extent{Offset: int64(p.offset + at), Length: int64(c.Size), Chunk: c}))
		}
	}
	top, err := layer.Finish()
	require.NoError(s, err)
	d.volume.Layers = append(append([]repo.Digest(nil), below.volume.Layers...), top)
	d.manifest, err = w.Commit(&repo.Manifest{Parent: below.manifest, Volumes: []repo.Volume{d.volume}})
	require.NoError(s, err)
	s.tag(name, d)
	return d
}

func (s *site) tag(name string, d disk) {
	_, err := s.SetName(s.Context(), repo.Ref{Name: name, Manifest: d.manifest})
	require.NoError(s, err)
}

func (s *site) open(d disk) *repo.Stack {
	stack, err := s.NewReader(s.Repo).Volume(s.Context(), d.volume)
	require.NoError(s, err)
	return stack
}

func (s *site) requireWhole(disks ...disk) {
	s.Helper()
	require.Empty(s, s.verify().Damage)
	for _, d := range disks {
		got := make([]byte, len(d.bytes))
		require.NoError(s, s.open(d).ReadAt(s.Context(), got, 0))
		require.Equal(s, repo.Sum(d.bytes), repo.Sum(got))
	}
}

func (s *site) verify(names ...string) *repo.Report {
	report, err := s.Verify(s.Context(), names, nil)
	require.NoError(s, err)
	return report
}

// objects returns the size of each object under the directories, by its key.
func (s *site) objects(dirs ...string) map[string]int64 {
	sizes := map[string]int64{}
	for _, dir := range dirs {
		require.NoError(s, filepath.Walk(filepath.Join(s.dir, dir), func(path string, info fs.FileInfo, err error) error {
			if err == nil && !info.IsDir() {
				sizes[path[len(s.dir)+1:]] = info.Size()
			}
			return err
		}))
	}
	return sizes
}

func (s *site) bytesIn(dirs ...string) (total int64) {
	for _, size := range s.objects(dirs...) {
		total += size
	}
	return total
}

// flip changes one bit of an object. A negative offset counts from its end.
func (s *site) flip(key string, offset int64) {
	path := filepath.Join(s.dir, key)
	data, err := os.ReadFile(path)
	require.NoError(s, err)
	data[(offset+int64(len(data)))%int64(len(data))] ^= 1
	require.NoError(s, os.WriteFile(path, data, 0o644))
}
