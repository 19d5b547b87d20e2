package cache

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"aenv/repo"
)

// A segment is two append-only files. ID.data holds stored chunks back to back.
// ID.list has a record for each, in little-endian, from which the index can be
// rebuilt; a record's position is its chunk's slot.
//
//	0        32       36       40     44        48
//	| digest | offset | stored | size | CRC-32C |
//
// Neither is synced, since whatever is read is verified. The modification time
// of the list is the segment's place in the eviction order.
const (
	dataSuffix = ".data"
	listSuffix = ".list"
	recordSize = 48
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// location says where a chunk lies.
type location struct {
	segment                    uint64
	slot, offset, stored, size uint32
}

type record struct {
	digest repo.Digest
	location
}

type segment struct {
	id      uint64
	base    string // the path without a suffix
	data    *os.File
	used    bitmap // by slot: read since it was last considered for eviction
	dropped bitmap // by slot: found damaged

	// The rest is the filler's alone.
	list   *os.File // nil once nothing more is appended
	length int64    // of data
	slots  uint32
}

type bitmap []atomic.Uint32

func newBitmap(bits uint32) bitmap { return make(bitmap, bits/32+1) }

func (b bitmap) holds(i uint32) bool { return int(i/32) < len(b) }
func (b bitmap) get(i uint32) bool   { return b[i/32].Load()&(1<<(i%32)) != 0 }

// set and take return what the bit was.
func (b bitmap) set(i uint32) bool  { return b[i/32].Or(1<<(i%32))&(1<<(i%32)) != 0 }
func (b bitmap) take(i uint32) bool { return b[i/32].And(^(1<<(i%32)))&(1<<(i%32)) != 0 }

func segmentBase(dir *directory, id uint64) string { return dir.join(fmt.Sprintf("%016x", id)) }

func segmentID(name string) (uint64, bool) {
	suffix := filepath.Ext(name)
	id, err := strconv.ParseUint(strings.TrimSuffix(name, suffix), 16, 63)
	return id, err == nil && (suffix == dataSuffix || suffix == listSuffix) && name == fmt.Sprintf("%016x%s", id, suffix)
}

func createSegment(dir *directory, id uint64, maxSlots uint32) (*segment, error) {
	const flags = os.O_RDWR | os.O_CREATE | os.O_EXCL
	s := &segment{id: id, base: segmentBase(dir, id), used: newBitmap(maxSlots), dropped: newBitmap(maxSlots)}
	var err error
	if s.data, err = os.OpenFile(s.base+dataSuffix, flags, 0o600); err != nil {
		return nil, err
	}
	if s.list, err = os.OpenFile(s.base+listSuffix, flags, 0o600); err != nil {
		s.remove()
		return nil, err
	}
	return s, nil
}

// loadSegments opens the segments in eviction order, and removes those that
// lack one of their files.
func loadSegments(dir *directory) ([]*segment, error) {
	entries, err := os.ReadDir(dir.path)
	if err != nil {
		return nil, err
	}
	var segments []*segment
	times := map[uint64]time.Time{}
	for _, e := range entries {
		id, ok := segmentID(e.Name())
		if _, seen := times[id]; !ok || seen {
			continue
		}
		s := &segment{id: id, base: segmentBase(dir, id)}
		if times[id], err = s.open(); err != nil {
			s.remove()
			continue
		}
		segments = append(segments, s)
	}
	slices.SortFunc(segments, func(a, b *segment) int {
		return cmp.Or(times[a.id].Compare(times[b.id]), cmp.Compare(a.id, b.id))
	})
	return segments, nil
}

func (s *segment) open() (modified time.Time, err error) {
	if s.data, err = os.Open(s.base + dataSuffix); err != nil {
		return modified, err
	}
	data, err1 := s.data.Stat()
	list, err2 := os.Stat(s.base + listSuffix)
	if err := errors.Join(err1, err2); err != nil {
		return modified, err
	}
	if list.Size() > maxSegmentBytes {
		return modified, errors.New("the list is larger than a segment")
	}
	s.length, s.slots = data.Size(), uint32(list.Size()/recordSize)
	s.used, s.dropped = newBitmap(s.slots), newBitmap(s.slots)
	return list.ModTime(), nil
}

func (s *segment) size() int64 { return s.length + int64(s.slots)*recordSize }

// append writes the data first and its record second.
func (s *segment) append(digest repo.Digest, size uint32, stored []byte) (record, error) {
	r := record{digest, location{s.id, s.slots, uint32(s.length), uint32(len(stored)), size}}
	b := append(make([]byte, 0, recordSize), digest[:]...)
	for _, field := range []uint32{r.offset, r.stored, r.size} {
		b = binary.LittleEndian.AppendUint32(b, field)
	}
	b = binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
	s.length += int64(len(stored)) // a failed write can take space too
	if _, err := s.data.Write(stored); err != nil {
		return r, err
	}
	if _, err := s.list.Write(b); err != nil {
		return r, err
	}
	s.slots++
	return r, nil
}

// records returns the sound records, and whether that is all of them.
func (s *segment) records() (records []record, whole bool) {
	list, _ := os.ReadFile(s.base + listSuffix) // an unreadable list is an empty one
	for slot := uint32(0); slot < s.slots && len(list) >= recordSize; slot, list = slot+1, list[recordSize:] {
		field := func(at int) uint32 { return binary.LittleEndian.Uint32(list[at:]) }
		r := record{repo.Digest(list), location{s.id, slot, field(32), field(36), field(40)}}
		if crc32.Checksum(list[:44], castagnoli) == field(44) {
			records = append(records, r)
		}
	}
	return records, len(records) == int(s.slots)
}

// read returns a chunk's stored and plain bytes, verified.
func (s *segment) read(r record) (stored, plain []byte, err error) {
	stored = make([]byte, r.stored)
	if _, err := s.data.ReadAt(stored, int64(r.offset)); err != nil {
		return nil, nil, err
	}
	plain, err = repo.DecodeChunk(repo.Chunk{Digest: r.digest, Size: r.size, Stored: r.stored}, stored)
	return stored, plain, err
}

// finish ends appending.
func (s *segment) finish() {
	if s.list != nil {
		s.list.Close()
		s.list = nil
	}
}

func (s *segment) close() {
	s.finish()
	s.data.Close()
}

func (s *segment) remove() {
	s.close()
	os.Remove(s.base + listSuffix)
	os.Remove(s.base + dataSuffix)
}
