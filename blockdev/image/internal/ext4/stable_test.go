package ext4

import (
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/image/internal/tree"
	"aenv/repo"
)

// history counts the chunks that no earlier build has stored.
type history struct {
	seed  maphash.Seed
	known map[uint64]bool
	fresh int
}

func (h *history) Put(data []byte) (*repo.Chunk, error) {
	if sum := maphash.Bytes(h.seed, data); !h.known[sum] {
		h.known[sum] = true
		h.fresh++
	}
	return &repo.Chunk{Size: uint32(len(data))}, nil
}

func sizedFile(size int64) *tree.Inode {
	n := &tree.Inode{Type: tree.Regular, Size: size}
	for off := int64(0); off < size; off += repo.MaxChunk {
		n.Data = append(n.Data, tree.Piece{Offset: off, Chunk: &repo.Chunk{Size: uint32(min(repo.MaxChunk, size-off))}})
	}
	return n
}

// The worst edit matters as much as the usual one: a collision must not set off
// a chain of moves, nor a renumbered directory change all its subdirectories.
func TestEditsChangeFewChunks(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	dirs := []*tree.Inode{newDir()}
	for i := range 20000 {
		dir := dirs[rng.IntN(1+rng.IntN(len(dirs)))]
		if i%10 == 0 {
			dirs = append(dirs, newDir())
			if i%30 == 0 {
				dir = dirs[min(i, 1)]
			}
			dir.Children[fmt.Sprint(i)] = dirs[len(dirs)-1]
		} else {
			dir.Children[fmt.Sprint(i)] = sizedFile(rng.Int64N(1 << (8 + rng.IntN(1+rng.IntN(16)))))
		}
	}
	h := &history{seed: maphash.MakeSeed(), known: map[uint64]bool{}}
	build := func(size int64) int {
		h.fresh = 0
		_, err := Build(t.Context(), dirs[0], size, h)
		require.NoError(t, err)
		return h.fresh
	}
	all := build(0)
	var changed []int
	for i := range 40 {
		added := sizedFile(12000)
		if i%4 == 0 {
			added = newDir()
		}
		dirs[rng.IntN(1+rng.IntN(len(dirs)))].Children[fmt.Sprint("new", i)] = added
		changed = append(changed, build(0))
	}
	slices.Sort(changed)
	t.Logf("of %d chunks, edits changed %v", all, changed)
	require.LessOrEqual(t, changed[len(changed)/2], 10)
	require.LessOrEqual(t, slices.Max(changed), 50)
	require.LessOrEqual(t, build(200<<30), 50, "chunks that a larger volume changes")
}
