package zfile

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// sample is partly incompressible and partly zeros.
func sample(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[:n/2])
	return data
}

func compress(t testing.TB, algorithm Algorithm, data []byte, step int) []byte {
	var file bytes.Buffer
	w := NewWriter(&file, algorithm)
	for part := range slices.Chunk(data, step) {
		_, err := w.Write(part)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return file.Bytes()
}

// open panics on a read outside the file.
func open(file []byte) (*Reader, error) {
	return Open(context.Background(), func(_ context.Context, p []byte, off int64) error {
		copy(p, file[off:off+int64(len(p)):len(file)])
		return nil
	}, int64(len(file)))
}

func readAll(file []byte) ([]byte, error) {
	r, err := open(file)
	if err != nil {
		return nil, err
	}
	data := make([]byte, min(r.Size(), 4<<20))
	return data, r.ReadAt(context.Background(), data, 0)
}

func TestChecksum(t *testing.T) {
	require.EqualValues(t, 0x3C9BD4E0, checksum(blockSeed, []byte("123456789")))
	require.EqualValues(t, 0x58E3FA20, checksum(0, []byte("123456789")))
}

func TestRoundTrip(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	for _, algorithm := range []Algorithm{LZ4, Zstd} {
		for _, size := range []int{0, 1, 4096, 32 << 10, 3<<20 + 17} {
			data := sample(size)
			file := compress(t, algorithm, data, 1000)
			require.True(t, bytes.Equal(file, compress(t, algorithm, data, 1<<20)), "the writes' sizes matter")
			r, err := open(file)
			require.NoError(t, err)
			require.EqualValues(t, size, r.Size())
			for range 100 {
				off := rng.IntN(size + 1)
				got := make([]byte, rng.IntN(min(size-off, 100_000)+1))
				require.NoError(t, r.ReadAt(t.Context(), got, int64(off)))
				require.True(t, bytes.Equal(data[off:off+len(got)], got), "%d bytes at %d", len(got), off)
			}
			require.ErrorIs(t, r.ReadAt(t.Context(), make([]byte, 1), int64(size)), ErrFormat)
		}
	}
}

func TestEveryByteIsChecked(t *testing.T) {
	for _, algorithm := range []Algorithm{LZ4, Zstd} {
		file := compress(t, algorithm, sample(5000), 5000)
		for i := range file {
			damaged := bytes.Clone(file)
			damaged[i] ^= 1
			_, err := readAll(damaged)
			require.ErrorIs(t, err, ErrFormat, "byte %d", i)
			_, err = readAll(file[:i])
			require.ErrorIs(t, err, ErrFormat, "cut at %d", i)
		}
	}
}

// craft makes a file of one block, whose header is complete and has a right CRC.
func craft(block []byte, change func(*header)) []byte {
	table := le.AppendUint32(nil, uint32(len(block)))
	h := header{
		flags: flagHeader | flagRewritten | flagCRCs, tableOffset: headerSize + uint64(len(block)),
		blocks: 1, size: 4096, tableCRC: checksum(0, table), blockSize: 4096, algorithm: LZ4,
	}
	change(&h)
	return slices.Concat(h.encode(), block, table, make([]byte, headerSize))
}

func deflated(t testing.TB, algorithm Algorithm, n int) []byte {
	block, err := (&compressor{algorithm: algorithm}).deflate(make([]byte, maxStored(n)), make([]byte, n))
	require.NoError(t, err)
	return block
}

func TestLyingHeaders(t *testing.T) {
	block := deflated(t, LZ4, 4096)
	data, err := readAll(craft(block, func(*header) {}))
	require.NoError(t, err)
	require.Equal(t, make([]byte, 4096), data)
	for want, change := range map[string]func(*header){
		"neither LZ4 nor zstd":  func(h *header) { h.algorithm = 0 },
		"not supported":         func(h *header) { h.flags |= flagTableCompressed },
		"not a power of two":    func(h *header) { h.blockSize = 1 << 30 },
		"exceed the limit":      func(h *header) { h.blocks, h.size = 1<<40, 1<<52 },
		"do not make":           func(h *header) { h.size = 1 << 63 },
		"lies outside the file": func(h *header) { h.blocks, h.size = maxBlocks, maxBlocks*4096 },
	} {
		_, err := readAll(craft(block, change))
		require.ErrorContains(t, err, want)
	}
}

func TestBlocksOfAnotherSize(t *testing.T) {
	for _, algorithm := range []Algorithm{LZ4, Zstd} {
		for _, size := range []int{4095, 4097, 512 << 10} {
			_, err := readAll(craft(deflated(t, algorithm, size), func(h *header) { h.algorithm = algorithm }))
			require.ErrorContains(t, err, "block 0 is damaged", "%d bytes", size)
		}
	}
}

func FuzzReader(f *testing.F) {
	for _, algorithm := range []Algorithm{LZ4, Zstd} {
		f.Add(compress(f, algorithm, bytes.Repeat([]byte("abc"), 3000), 9000))
		// Without CRCs, changes get past the header and into the blocks.
		f.Add(craft(deflated(f, algorithm, 4096), func(h *header) { h.algorithm, h.flags = algorithm, h.flags&^flagCRCs }))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		if _, err := readAll(file); err != nil {
			require.ErrorIs(t, err, ErrFormat)
		}
	})
}
