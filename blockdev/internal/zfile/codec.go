package zfile

import (
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Algorithm is how blocks are compressed.
type Algorithm uint8

// The values are those of the format.
const (
	LZ4  Algorithm = 1 // the raw block format
	Zstd Algorithm = 2 // one frame for each block
)

// maxZstdWindow admits what an encoder declares when it is not told the size.
// The output is bounded by the block, whatever the window.
const maxZstdWindow = 8 << 20

var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(maxZstdWindow), zstd.WithDecodeAllCapLimit(true))
})

var zstdEncoder = sync.OnceValues(func() (*zstd.Encoder, error) {
	return zstd.NewWriter(nil, zstd.WithEncoderCRC(false), zstd.WithWindowSize(2*maxBlockSize))
})

// maxStored is above what a block of n bytes can grow to, its CRC included.
func maxStored(n int) int { return n + n/128 + 128 }

// inflate fills exactly plain.
func (a Algorithm) inflate(plain, stored []byte) (err error) {
	var n int
	if a == LZ4 {
		n, err = lz4.UncompressBlock(stored, plain)
	} else {
		n, err = inflateZstd(plain, stored)
	}
	if err == nil && n != len(plain) {
		return fmt.Errorf("it holds %d bytes, not %d", n, len(plain))
	}
	return err
}

func inflateZstd(plain, stored []byte) (int, error) {
	decoder, err := zstdDecoder()
	if err != nil {
		return 0, err
	}
	out, err := decoder.DecodeAll(stored, plain[:0:len(plain)])
	copy(plain, out) // in case the decoder moved to a buffer of its own
	return len(out), err
}

// compressor gives equal bytes for equal blocks.
type compressor struct {
	algorithm Algorithm
	lz4       lz4.Compressor
}

// deflate builds its result in room, which holds maxStored bytes.
func (c *compressor) deflate(room, plain []byte) ([]byte, error) {
	if c.algorithm == LZ4 {
		n, err := c.lz4.CompressBlock(plain, room)
		return room[:n], err
	}
	encoder, err := zstdEncoder()
	if err != nil {
		return nil, err
	}
	return encoder.EncodeAll(plain, room[:0]), nil
}
