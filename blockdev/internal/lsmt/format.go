// Package lsmt reads and writes overlaybd's LSMT layer files.
//
//	header (4096 bytes) | data | index | trailer (4096 bytes)
//
// Header and trailer share one layout, little-endian:
//
//	0   magic (24)         40  index entries (8)    132 version 1, 1
//	24  structure size (4) 48  virtual size (8)     134 free text, zeros
//	28  flags (4)          56  UUID (37)
//	32  index offset (8)   93  parent UUID (37)
//
// An index entry is two 64-bit words, counted in 512-byte sectors:
//
//	bits 0-49 virtual sector | 50-63 length
//	bits 0-54 file sector    | 55 zeroed | 56-63 unused
//
// The format has no checksum.
package lsmt

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Sector is the unit that an index maps.
const Sector = 512

const (
	// maxSize bounds a volume's size.
	maxSize = 1 << 50
	// maxEntries bounds a file's index, and so the memory that it takes.
	maxEntries = 1 << 23

	blockSize     = 4096 // of header and trailer
	entrySize     = 16
	structureSize = 390
	maxRun        = 16376 * Sector // the longest entry that keeps 4 KiB alignment
	paddingSector = 1<<50 - 1
	zeroedBit     = 1 << 55

	flagHeader = 1 << 0
	flagData   = 1 << 1
	flagSealed = 1 << 2

	magic  = "LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a"
	noUUID = "00000000-0000-0000-0000-000000000000"
)

// ErrFormat marks a file or a list of extents that makes no valid layer.
var ErrFormat = errors.New("not a valid LSMT layer")

var le = binary.LittleEndian

// Extent maps a range of the volume to the file, in bytes.
type Extent struct {
	Offset     int64
	Length     int64
	FileOffset int64
}

// zeroed is the FileOffset of a decoded extent that reads as zeros.
const zeroed = -1

func (e Extent) end() int64 { return e.Offset + e.Length }

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

func appendBlock(dst []byte, flags uint32, indexOffset, entries, size int64) []byte {
	var b [blockSize]byte
	copy(b[:], magic)
	le.PutUint32(b[24:], structureSize)
	le.PutUint32(b[28:], flags)
	le.PutUint64(b[32:], uint64(indexOffset))
	le.PutUint64(b[40:], uint64(entries))
	le.PutUint64(b[48:], uint64(size))
	copy(b[56:], noUUID)
	copy(b[93:], noUUID)
	b[132], b[133] = 1, 1
	return append(dst, b[:]...)
}

func encodeHeader(size int64) []byte {
	return appendBlock(nil, flagHeader|flagData|flagSealed, 0, 0, size)
}

// encodeTail returns the index, padded to whole blocks, and the trailer.
func encodeTail(extents []Extent, indexOffset, size int64) ([]byte, error) {
	tail := make([]byte, 0, len(extents)*entrySize+2*blockSize)
	for _, e := range extents {
		for done := int64(0); done < e.Length; done += maxRun {
			sectors := min(e.Length-done, maxRun) / Sector
			tail = le.AppendUint64(tail, uint64((e.Offset+done)/Sector)|uint64(sectors)<<50)
			stored := uint64((e.FileOffset + done) / Sector)
			if e.FileOffset == zeroed {
				stored = zeroedBit | blockSize/Sector // upstream checks the range of this sector too
			}
			tail = le.AppendUint64(tail, stored)
		}
	}
	for len(tail)%blockSize != 0 {
		tail = le.AppendUint64(le.AppendUint64(tail, paddingSector), 0)
	}
	entries := int64(len(tail) / entrySize)
	if entries > maxEntries {
		return nil, fmt.Errorf("%w: %d extents exceed the limit of %d", ErrFormat, entries, maxEntries)
	}
	return appendBlock(tail, flagData|flagSealed, indexOffset, entries, size), nil
}

// decode returns the extents and the virtual size of a sealed file. The extents
// are sorted and disjoint, and lie inside both the volume and the file's data.
func decode(r io.ReaderAt, fileSize int64) ([]Extent, int64, error) {
	if fileSize < 2*blockSize {
		return nil, 0, fmt.Errorf("%w: only %d bytes", ErrFormat, fileSize)
	}
	if _, err := readBlock(r, 0, flagHeader|flagData, flagHeader|flagData); err != nil {
		return nil, 0, fmt.Errorf("header: %w", err)
	}
	trailerOffset := uint64(fileSize - blockSize)
	trailer, err := readBlock(r, int64(trailerOffset), flagHeader|flagData|flagSealed, flagData|flagSealed)
	if err != nil {
		return nil, 0, fmt.Errorf("trailer: %w", err)
	}
	indexOffset, entries, size := le.Uint64(trailer[32:]), le.Uint64(trailer[40:]), le.Uint64(trailer[48:])
	switch {
	case size > maxSize:
		return nil, 0, fmt.Errorf("%w: a volume of %d bytes exceeds the limit of %d", ErrFormat, size, maxSize)
	case entries > maxEntries:
		return nil, 0, fmt.Errorf("%w: %d extents exceed the limit of %d", ErrFormat, entries, maxEntries)
	case indexOffset < blockSize || indexOffset > trailerOffset || entries*entrySize > trailerOffset-indexOffset:
		return nil, 0, fmt.Errorf("%w: the index lies outside the file", ErrFormat)
	}
	index := make([]byte, entries*entrySize)
	if _, err := r.ReadAt(index, int64(indexOffset)); err != nil {
		return nil, 0, fmt.Errorf("index: %w", err)
	}
	extents, err := decodeIndex(index, int64(indexOffset), int64(size))
	return extents, int64(size), err
}

func readBlock(r io.ReaderAt, off int64, mask, flags uint32) ([]byte, error) {
	b := make([]byte, blockSize)
	if _, err := r.ReadAt(b, off); err != nil {
		return nil, err
	}
	if string(b[:len(magic)]) != magic {
		return nil, fmt.Errorf("%w: wrong magic", ErrFormat)
	}
	if got := le.Uint32(b[28:]); got&mask != flags {
		return nil, fmt.Errorf("%w: wrong flags %#x", ErrFormat, got)
	}
	return b, nil
}

func decodeIndex(index []byte, dataEnd, size int64) ([]Extent, error) {
	extents := make([]Extent, 0, len(index)/entrySize)
	var end int64
	for ; len(index) > 0; index = index[entrySize:] {
		virtual, stored := le.Uint64(index), le.Uint64(index[8:])
		if virtual&paddingSector == paddingSector {
			continue
		}
		e := Extent{Offset: int64(virtual&paddingSector) * Sector, Length: int64(virtual>>50) * Sector, FileOffset: zeroed}
		if e.Length == 0 || e.Offset < end || e.end() > roundUp(size, Sector) {
			return nil, fmt.Errorf("%w: the extent at %d is empty, out of order or outside the volume", ErrFormat, e.Offset)
		}
		if stored&zeroedBit == 0 {
			sector := int64(stored & (zeroedBit - 1))
			if sector < blockSize/Sector || sector+e.Length/Sector > dataEnd/Sector {
				return nil, fmt.Errorf("%w: the extent at %d lies outside the data", ErrFormat, e.Offset)
			}
			e.FileOffset = sector * Sector
		}
		extents, end = append(extents, e), e.end()
	}
	return extents, nil
}
