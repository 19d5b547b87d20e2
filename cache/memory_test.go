package cache

import (
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func TestUnusedChunksAgeOutOfMemory(t *testing.T) {
	const size = 1024
	m, chunks := newMemory(minShardBytes), make([]repo.Chunk, 8)
	for i := range chunks {
		chunks[i] = repo.Chunk{Digest: repo.Sum([]byte{byte(i)}), Size: size}
		m.put(chunks[i].Digest, make([]byte, size))
	}
	held := func() (numbers []int) {
		for i := range chunks {
			if m.has(&chunks[i].Digest) {
				numbers = append(numbers, i)
			}
		}
		return numbers
	}
	m.get(&chunks[1])
	require.Empty(t, m.age(0))
	require.Len(t, held(), len(chunks), "all are new")

	m.get(&chunks[0])
	require.Equal(t, []repo.Digest{chunks[1].Digest}, m.age(3*(size+entryOverhead)), "the disk learns of its hit")
	require.Equal(t, []int{0, 6, 7}, held())

	m.get(&chunks[7])
	m.age(0)
	require.Equal(t, []int{7}, held())
}
