package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/location"
	"aenv/server/api"
)

// stopWriteback keeps written files in the guest's memory alone. A disk without a
// guaranteed share of the dirty limit is written out whenever it has been idle.
const stopWriteback = `sudo sh -c 'echo 0 >/proc/sys/vm/dirty_writeback_centisecs && echo 50 >/sys/block/vda/bdi/min_ratio'`

// dirtyKiB is how much file data the guest has not written to its disk.
func (b *box) dirtyKiB() int {
	b.t.Helper()
	kib, err := strconv.Atoi(strings.Fields(b.run("grep ^Dirty: /proc/meminfo"))[1])
	require.NoError(b.t, err)
	return kib
}

func TestTenGenerationsKeepProcessesAndUnsyncedFiles(t *testing.T) {
	t.Parallel()
	b := sharedNode(t).create(t, "base")
	b.run(stopWriteback)
	b.startCounter()
	sums := b.run("head -c 2M /dev/urandom >unsynced && md5sum unsynced")
	var log []string
	for generation := 1; generation <= 10; generation++ {
		log = append(log, strconv.Itoa(generation))
		b.run(fmt.Sprintf("echo %d >>log; echo %[1]d >synced; sync synced", generation))
		b.pause()
		require.Equal(t, "paused", b.info().State)
		if generation%3 == 0 { // some resume from the repository, the others from staging
			b.awaitDurable()
		}
		b.resume()
		require.Equal(t, fmt.Sprintf("%d\n%[1]d\n%s", generation, strings.Join(log, "\n")), b.run(count+"; cat synced log"))
	}
	require.GreaterOrEqual(t, b.dirtyKiB(), 2048, "the file should still be unsynced")
	require.Equal(t, sums, b.run("md5sum unsynced"))
	// Read back from the disk, which has to belong to the same moment as memory.
	require.Equal(t, sums+"\n10", b.run("sync; sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches'; md5sum unsynced; cat synced"))
}

func TestSixteenForksInheritAndDiverge(t *testing.T) {
	t.Parallel()
	source := sharedNode(t).createWith(t, api.NewSandbox{
		TemplateID: "base", Timeout: anHour, EnvVars: map[string]string{"TASK": "a b=c"}, Metadata: map[string]string{"group": "7"},
	})
	source.run(stopWriteback)
	source.startCounter()
	require.Equal(t, "1", source.run("echo synced >disk; sync disk; echo unsynced >cached; "+count))
	source.pause()
	source.resume()

	children := source.fork(16)
	require.Equal(t, "2", source.run("echo source >>disk; echo source >>cached; sync disk; "+count))
	distinct := map[string]bool{source.SandboxID: true, source.EnvdAccessToken: true}
	for i, child := range children {
		// Child i counts i+1 times, and writes through to its disk.
		out := strings.Split(child.run(fmt.Sprintf(
			`echo %d | tee -a cached >>disk; sync disk; for ((k = 0; k <= %[1]d; k++)); do %s; done >/dev/null; echo $E2B_SANDBOX_ID; echo $SRANDOM$SRANDOM; echo $TASK`, i, count)), "\n")
		require.Equal(t, []string{child.SandboxID, out[1], "a b=c"}, out)
		distinct[child.SandboxID], distinct[child.EnvdAccessToken], distinct[out[1]] = true, true, true
	}
	require.Len(t, distinct, 2+3*16, "IDs, tokens and kernel randomness must all differ")

	const look = count + "; dd if=disk iflag=direct status=none; cat cached"
	for i, child := range children {
		require.Equal(t, fmt.Sprintf("%d\nsynced\n%d\nunsynced\n%[2]d", i+3, i), child.run(look))
	}
	require.Equal(t, "3\nsynced\nsource\nunsynced\nsource", source.run(look))
	require.Equal(t, map[string]string{"group": "7"}, children[0].info().Metadata)

	stranger := children[0].Sandbox
	stranger.EnvdAccessToken = source.EnvdAccessToken
	_, err := source.node.Run(t.Context(), stranger, "true")
	require.ErrorContains(t, err, "X-Access-Token is missing or wrong")

	// A child outlives its source, also through the repository.
	require.NoError(t, source.node.Delete(t.Context(), source.SandboxID))
	children[5].pause()
	children[5].awaitDurable()
	children[5].resume()
	require.Equal(t, "9\nsynced\n5\nunsynced\n5", children[5].run(look))
}

func TestForkAndSnapshotOfAPausedSandbox(t *testing.T) {
	t.Parallel()
	b := sharedNode(t).create(t, "base")
	b.startCounter()
	b.pause()
	snapshot := b.snapshot("")
	require.Equal(t, "1", b.fork(1)[0].run(count))
	require.Equal(t, "1", b.node.create(t, snapshot).run(count))
	require.Equal(t, "paused", b.info().State)
}

func TestPushedSnapshotStartsOnASecondNode(t *testing.T) {
	t.Parallel()
	first, second := sharedNode(t), newNode(t, "")
	require.Equal(t, "[]", strings.TrimSpace(second.aenvRepo(t, "ls", "--json")))
	b := first.create(t, "base")
	b.startCounter()
	require.Equal(t, "1", b.run("echo kept >file; "+count))
	id := b.snapshot("")
	require.Equal(t, "2", b.run(count), "the source runs on")
	require.Contains(t, first.aenvRepo(t, "show", id, "--json"), `"flushed": true`)

	first.aenvRepo(t, "push", id, second.repo())
	before := time.Now().Unix()
	out := strings.Split(second.create(t, id).run(count+"; cat file; echo $EPOCHSECONDS; git --version"), "\n")
	require.Equal(t, []string{"2", "kept"}, out[:2])
	clock, err := strconv.ParseInt(out[2], 10, 64)
	require.NoError(t, err)
	require.GreaterOrEqual(t, clock, before, "the guest's clock must be set")
	require.Contains(t, out[3], "git version")
	require.Less(t, treeBytes(second.path("cache")), treeBytes(second.repo()), "the node loads only what the guest reads")
}

func TestPauseStoresAboutWhatChanged(t *testing.T) {
	b := sharedNode(t).create(t, "base")
	grownBy := func(script string) int64 {
		before := treeBytes(b.node.repo())
		b.run(script)
		b.pause()
		b.awaitDurable()
		b.resume()
		return treeBytes(b.node.repo()) - before
	}
	require.InDelta(t, 34<<20, grownBy("head -c 32M /dev/urandom >/dev/shm/dirty"), 2<<20)
	require.Less(t, grownBy("true"), int64(3<<20), "the next generation must not store those pages again")
}

func TestDamagedPackNeverReachesAGuest(t *testing.T) {
	t.Parallel()
	first, second := sharedNode(t), newNode(t, "")
	b := first.create(t, "base")
	// No page of memory equals the block, or the memory would refer to its chunk too.
	block := b.run(`python3 -c 'import hashlib, mmap, os
block = memoryview(mmap.mmap(-1, 8192))[512:4608]
block[:] = os.urandom(4096)
os.write(os.open("data", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), block)
print(hashlib.sha256(block).hexdigest())'`)
	first.aenvRepo(t, "push", b.snapshot("damaged"), second.repo())
	pack := damageBlock(t, second.repo(), "damaged", strings.Fields(block)[0])

	result, err := second.Run(t.Context(), second.create(t, "damaged").Sandbox, "dd if=data bs=4096 iflag=direct | wc -c")
	require.NoError(t, err)
	require.Contains(t, result.Stderr, "Input/output error")
	require.Equal(t, "0\n", result.Stdout)
	log, err := os.ReadFile(second.path("run", "blocks", "blockd.log"))
	require.NoError(t, err)
	require.Contains(t, string(log), pack)
}

// damageBlock flips a bit in the chunk that holds the root disk's block with that
// SHA-256, which the top layer must have written, and returns the pack's name.
func damageBlock(t *testing.T, dir, name, sum string) string {
	r, err := location.Open(t.Context(), dir)
	require.NoError(t, err)
	ref, err := r.Resolve(t.Context(), name)
	require.NoError(t, err)
	m, err := r.Manifest(t.Context(), ref.Manifest)
	require.NoError(t, err)
	root, _ := m.Volume(repo.RootVolume)
	root.Layers = root.Layers[len(root.Layers)-1:]
	top, err := r.NewReader(r).Volume(t.Context(), root)
	require.NoError(t, err)
	for e, err := range top.Extents(t.Context(), 0, root.Size) {
		require.NoError(t, err)
		for off, block := e.Offset, make([]byte, 4096); e.Chunk != nil && off < e.End(); off += 4096 {
			require.NoError(t, top.ReadAt(t.Context(), block, off))
			if repo.Sum(block).Hex() == sum {
				pack := e.Chunk.Pack.String()
				path := filepath.Join(dir, "packs", pack[:3], pack)
				data, err := os.ReadFile(path)
				require.NoError(t, err)
				data[e.Chunk.Offset+e.Chunk.Stored/2] ^= 1
				require.NoError(t, os.WriteFile(path, data, 0o600))
				return pack
			}
		}
	}
	require.FailNow(t, "the block is not in the top layer")
	return ""
}
