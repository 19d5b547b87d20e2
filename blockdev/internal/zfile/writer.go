package zfile

import (
	"bufio"
	"fmt"
	"io"
)

// LZ4 gets upstream's usual block. zstd pays off only on larger ones, and this is
// the largest that upstream reads even if it grew.
const (
	lz4BlockSize  = 4 << 10
	zstdBlockSize = 32 << 10
)

// Writer compresses a stream, with a CRC on every block. Equal streams give equal
// files, however they are cut into writes.
type Writer struct {
	out        *bufio.Writer // keeps the first error
	compressor compressor
	header     header
	block      []byte // plain, not yet full
	room       []byte
	table      []byte
}

// NewWriter starts a ZFile, which Close completes.
func NewWriter(w io.Writer, algorithm Algorithm) *Writer {
	size := lz4BlockSize
	if algorithm == Zstd {
		size = zstdBlockSize
	}
	z := &Writer{
		out: bufio.NewWriterSize(w, 256<<10), compressor: compressor{algorithm: algorithm},
		header: header{flags: flagHeader | flagData | flagCRCs, blockSize: uint32(size), algorithm: algorithm, blockCRCs: true},
		block:  make([]byte, 0, size), room: make([]byte, maxStored(size)),
	}
	_, _ = z.out.Write(z.header.encode())
	z.header.tableOffset = headerSize
	return z
}

func (z *Writer) Write(p []byte) (int, error) {
	for done := 0; done < len(p); {
		n := min(len(p)-done, cap(z.block)-len(z.block))
		z.block, done = append(z.block, p[done:done+n]...), done+n
		if len(z.block) == cap(z.block) {
			if err := z.flushBlock(); err != nil {
				return done, err
			}
		}
	}
	return len(p), nil
}

func (z *Writer) flushBlock() error {
	if z.header.blocks == maxBlocks {
		return fmt.Errorf("the ZFile exceeds the limit of %d blocks of %d bytes", maxBlocks, z.header.blockSize)
	}
	stored, err := z.compressor.deflate(z.room, z.block)
	if err != nil {
		return err
	}
	stored = le.AppendUint32(stored, checksum(blockSeed, stored))
	z.table = le.AppendUint32(z.table, uint32(len(stored)))
	z.header.blocks++
	z.header.size += uint64(len(z.block))
	z.header.tableOffset += uint64(len(stored))
	z.block = z.block[:0]
	_, err = z.out.Write(stored)
	return err
}

// Close writes the last block, the jump table and the trailer.
func (z *Writer) Close() error {
	if len(z.block) > 0 {
		if err := z.flushBlock(); err != nil {
			return err
		}
	}
	z.header.flags, z.header.tableCRC = flagData|flagSealed|flagCRCs, checksum(0, z.table)
	_, _ = z.out.Write(z.table)
	_, _ = z.out.Write(z.header.encode())
	return z.out.Flush()
}
