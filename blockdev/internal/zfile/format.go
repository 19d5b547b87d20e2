// Package zfile reads and writes overlaybd's ZFile: a stream compressed in
// blocks that can be read in any order.
//
//	header (512 bytes) | blocks | jump table | trailer (512 bytes)
//
// Header and trailer share one layout, little-endian:
//
//	0   magic (24)          40  table offset (8)    72  block size (4)
//	24  structure size (4)  48  blocks (8)          76  algorithm (1)
//	28  CRC of these 512    56  plain size (8)      84  dictionary size (4)
//	32  flags (8)           64  CRC of the table    88  blocks end in a CRC (1)
//
// The jump table holds each block's stored length in 4 bytes.
package zfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"strings"
)

const (
	// maxBlocks bounds the jump table: 256 GiB in blocks of 4 KiB.
	maxBlocks = 1 << 26

	minBlockSize  = 4 << 10
	maxBlockSize  = 64 << 10
	headerSize    = 512
	structureSize = 96
	crcSize       = 4
	blockSeed     = 100007

	flagHeader          = 1 << 0
	flagData            = 1 << 1
	flagSealed          = 1 << 2
	flagRewritten       = 1 << 3 // the header holds the final values
	flagCRCs            = 1 << 4
	flagTableCompressed = 1 << 5

	magic = "ZFile\x00\x01\x00tuji.yyf@Alibaba"
)

// ErrFormat marks bytes that make no valid ZFile.
var ErrFormat = errors.New("not a valid ZFile")

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// Is reports whether a stream that starts with head is a ZFile.
func Is(head []byte) bool { return strings.HasPrefix(string(head), magic) }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrFormat, fmt.Sprintf(format, args...))
}

// checksum is CRC-32C without its two inversions.
func checksum(seed uint32, data []byte) uint32 { return ^crc32.Update(^seed, castagnoli, data) }

// header is a header or a trailer. Old files hold junk in the fields that their
// flags do not vouch for.
type header struct {
	flags                     uint64
	tableOffset, blocks, size uint64
	tableCRC, blockSize       uint32
	algorithm                 Algorithm
	dictionary, blockCRCs     bool
}

func (h header) encode() []byte {
	b := make([]byte, headerSize)
	copy(b, magic)
	le.PutUint32(b[24:], structureSize)
	le.PutUint64(b[32:], h.flags)
	le.PutUint64(b[40:], h.tableOffset)
	le.PutUint64(b[48:], h.blocks)
	le.PutUint64(b[56:], h.size)
	le.PutUint32(b[64:], h.tableCRC)
	le.PutUint32(b[72:], h.blockSize)
	b[76] = byte(h.algorithm)
	if h.blockCRCs {
		b[88] = 1
	}
	le.PutUint32(b[28:], checksum(0, b))
	return b
}

// decodeHeader changes b.
func decodeHeader(b []byte) (header, error) {
	if !Is(b) {
		return header{}, invalid("wrong magic")
	}
	h := header{
		flags: le.Uint64(b[32:]), tableOffset: le.Uint64(b[40:]), blocks: le.Uint64(b[48:]), size: le.Uint64(b[56:]),
		tableCRC: le.Uint32(b[64:]), blockSize: le.Uint32(b[72:]), algorithm: Algorithm(b[76]),
		dictionary: b[78] != 0 || le.Uint32(b[84:]) != 0, blockCRCs: b[88] != 0,
	}
	want := le.Uint32(b[28:])
	le.PutUint32(b[28:], 0)
	if h.flags&flagCRCs != 0 && checksum(0, b) != want {
		return header{}, invalid("wrong CRC")
	}
	return h, nil
}

// check makes sure that the table of a complete header may be read.
func (h header) check(fileSize uint64) error {
	block, end := uint64(h.blockSize), fileSize-headerSize
	switch {
	case h.algorithm != LZ4 && h.algorithm != Zstd:
		return invalid("algorithm %d is neither LZ4 nor zstd", h.algorithm)
	case h.dictionary || h.flags&flagTableCompressed != 0:
		return invalid("dictionaries and compressed jump tables are not supported")
	case block < minBlockSize || block > maxBlockSize || block&(block-1) != 0:
		return invalid("block size %d is not a power of two from 4 to 64 KiB", block)
	case h.blocks > maxBlocks:
		return invalid("%d blocks exceed the limit of %d", h.blocks, maxBlocks)
	case h.size > h.blocks*block || h.size+block <= h.blocks*block:
		return invalid("%d blocks of %d bytes do not make %d bytes", h.blocks, block, h.size)
	case h.tableOffset < headerSize || h.tableOffset > end || h.blocks*4 > end-h.tableOffset:
		return invalid("the jump table lies outside the file, which may be truncated")
	}
	return nil
}
