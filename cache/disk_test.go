package cache

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/repo"
)

// churn adds about mib MiB of chunks that are never read, calling each after every 2 MiB.
func (f *fixture) churn(c *Cache, mib int, each func()) {
	for range mib / 2 {
		addRaw(c, f.data(32, repo.MaxChunk)...)
		f.settle(c)
		each()
	}
}

func TestEvictionKeepsWhatIsUsed(t *testing.T) {
	for name, memory := range map[string]int64{"read from disk": noMemory, "read from memory": 0} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			chunks, c := f.chunks(96), f.open(memory)
			f.read(c, chunks)
			// Whole segments of used chunks, and used ones scattered among the unused.
			hot, cold := slices.Clone(chunks[:32]), []repo.Chunk{}
			for some := range slices.Chunk(chunks[48:], 4) {
				hot, cold = append(hot, some[0]), append(cold, some[1:]...)
			}
			f.churn(c, 128, func() {
				require.LessOrEqual(t, f.usage(), int64(MinBytes))
				require.Zero(t, f.read(c, hot))
			})
			s := c.Stats()
			require.Positive(t, s.Evicted)
			require.Zero(t, s.FailedFills+s.Damaged)
			require.Greater(t, s.DiskBytes, int64(MinBytes*5/8))
			require.NoError(t, c.Close())

			c = f.open(noMemory)
			require.Zero(t, c.Stats().Rebuilds)
			require.Zero(t, f.read(c, hot))
			require.Equal(t, len(cold), f.read(c, cold))
		})
	}
}

func TestHitsOutliveTheMemoryTier(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(64), f.open(1<<20)
	f.read(c, chunks[:2])
	f.read(c, chunks[:1])
	f.read(c, chunks[2:]) // pushes both out of memory
	f.churn(c, 56, func() {})
	require.Zero(t, f.read(c, chunks[:1]))
	require.Equal(t, 1, f.read(c, chunks[1:2]))
}

func TestTinyChunksKeepToTheLimit(t *testing.T) {
	f := newFixture(t)
	c := f.open(noMemory)
	var last []repo.Chunk
	for round := 0; c.Stats().Evicted < 16384; round++ {
		require.Less(t, round, 100, "nothing is evicted")
		last = addRaw(c, f.data(4096, 32)...)
		f.settle(c)
		require.LessOrEqual(t, f.usage(), int64(MinBytes))
	}
	require.Zero(t, c.Stats().FailedFills)
	require.Zero(t, f.read(c, last))
}

func TestSmallerLimitAppliesAtOpen(t *testing.T) {
	f := newFixture(t)
	c, err := Open(Config{Dir: f.dir, Bytes: 4 * MinBytes, MemoryBytes: noMemory}, f.repo)
	require.NoError(t, err)
	f.churn(c, 80, func() {})
	newest := addRaw(c, f.data(4, 4096)...)
	require.NoError(t, c.Close())
	require.Greater(t, f.usage(), int64(MinBytes))
	c = f.open(noMemory)
	require.LessOrEqual(t, f.usage(), int64(MinBytes))
	require.Zero(t, f.read(c, newest))
}

func (f *fixture) flip(path string, at int) {
	data, err := os.ReadFile(path)
	require.NoError(f, err)
	require.NoError(f, os.WriteFile(path, flipped(data, (at+len(data))%len(data)), 0o600))
}

func TestDamagedChunksAreRefetched(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(8), f.open(noMemory)
	f.read(c, chunks)
	data := f.glob("*" + dataSuffix)[0]
	f.flip(data, 100)
	f.flip(data, -100)
	require.Equal(t, 2, f.read(c, chunks))
	require.Zero(t, f.read(c, chunks))
	require.EqualValues(t, 2, c.Stats().Damaged)
	require.NoError(t, c.Close())

	require.NoError(t, os.Remove(filepath.Join(f.dir, sealName)))
	c = f.open(noMemory)
	require.Zero(t, f.read(c, chunks), "a rebuild finds the sound copies")
	require.NoError(t, os.Truncate(data, 0))
	require.Equal(t, 8, f.read(c, chunks))
	require.EqualValues(t, 8, c.Stats().Damaged)
}

func TestIndexIsRebuilt(t *testing.T) {
	for name, c := range map[string]struct {
		damage func(f *fixture)
		misses int
	}{
		"missing":  {damage: func(f *fixture) { require.NoError(f, os.RemoveAll(f.glob(indexName)[0])) }},
		"table":    {damage: func(f *fixture) { f.flip(f.glob(indexName + "/*.sst")[0], -3) }},
		"manifest": {damage: func(f *fixture) { f.flip(f.glob(indexName + "/MANIFEST")[0], 0) }},
		"torn list": {misses: 2, damage: func(f *fixture) {
			list := f.glob("*" + listSuffix)[0]
			f.flip(list, 33)
			require.NoError(f, os.Truncate(list, 8*recordSize-1))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			chunks, cache := f.chunks(8), f.open(noMemory)
			f.read(cache, chunks)
			require.NoError(t, cache.Close())
			c.damage(f)
			cache = f.open(noMemory)
			require.EqualValues(t, 1, cache.Stats().Rebuilds)
			require.Equal(t, c.misses, f.read(cache, chunks))
		})
	}
}

func TestKilledProcess(t *testing.T) {
	f := newFixture(t)
	data := f.data(64, repo.MaxChunk)
	if dir := os.Getenv("AENV_TEST_VICTIM"); dir != "" {
		f.dir = dir
		c := f.open(noMemory)
		addRaw(c, data...)
		f.churn(c, 32, func() { fmt.Println("filling") })
		_, _ = os.Stdin.Read(make([]byte, 1))
		return
	}
	older, c := f.chunks(8), f.open(noMemory)
	f.read(c, older)
	require.NoError(t, c.Close())

	victim := exec.Command(os.Args[0], "-test.run=^TestKilledProcess$")
	victim.Env = append(os.Environ(), "AENV_TEST_VICTIM="+f.dir, "TMPDIR="+t.TempDir())
	_, err := victim.StdinPipe()
	require.NoError(t, err)
	out, err := victim.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, victim.Start())
	line, _ := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, victim.Process.Kill())
	require.ErrorContains(t, victim.Wait(), "killed")
	require.Equal(t, "filling\n", line)

	c = f.open(noMemory)
	require.EqualValues(t, 1, c.Stats().Rebuilds)
	require.Zero(t, f.read(c, append(older, f.commit(repo.WriterOptions{}, data)...)))
}

func TestDeletedWhileRunning(t *testing.T) {
	for _, what := range []string{"", indexName, markerName} {
		t.Run("cache/"+what, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			chunks, c := f.chunks(64), f.open(noMemory)
			f.read(c, chunks[:32])
			first := c.filler.disk.Load()
			stop := f.readers(c, chunks)
			f.eventually(func() bool { return os.RemoveAll(filepath.Join(f.dir, what)) == nil })
			f.eventually(func() bool {
				d := c.filler.disk.Load()
				return d != nil && d != first && c.Stats().DiskError == nil
			})
			stop()
			f.read(c, chunks)
			require.NoError(t, c.Close())
			require.Zero(t, f.read(f.open(noMemory), chunks))
		})
	}
}

func TestCloseAfterDeletion(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(8), f.open(0)
	f.read(c, chunks)
	require.NoError(t, os.RemoveAll(f.dir))
	require.NoError(t, c.Close())
	require.Equal(t, 8, f.read(f.open(0), chunks))
}

// readers reads and checks random chunks until stop is called.
func (f *fixture) readers(c *Cache, chunks []repo.Chunk) (stop func()) {
	var g errgroup.Group
	var done atomic.Bool
	for seed := range uint64(3) {
		g.Go(func() error {
			for random := rand.New(rand.NewPCG(seed, 0)); !done.Load(); {
				some := chunks[random.IntN(len(chunks)-1):][:2]
				plain, err := c.ReadChunks(f.Context(), some)
				if err != nil {
					return err
				}
				if repo.Sum(plain[0]) != some[0].Digest || repo.Sum(plain[1]) != some[1].Digest {
					return fmt.Errorf("wrong bytes near %s", some[0].Digest)
				}
			}
			return nil
		})
	}
	return func() {
		done.Store(true)
		require.NoError(f, g.Wait())
	}
}

func TestReadsBesideEviction(t *testing.T) {
	f := newFixture(t)
	chunks, c := f.chunks(1280), f.open(4<<20)
	stop := f.readers(c, chunks)
	f.eventually(func() bool { return c.Stats().Evicted > 500 })
	stop()
	f.settle(c)
	require.Zero(t, c.Stats().Damaged)
	require.LessOrEqual(t, f.usage(), int64(MinBytes))
}
