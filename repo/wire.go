package repo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// appendNumbers appends each value as an unsigned LEB128.
func appendNumbers[T int | int64 | uint32](out []byte, values ...T) []byte {
	for _, v := range values {
		out = binary.AppendUvarint(out, uint64(v))
	}
	return out
}

// scanner reads untrusted bytes. After its first error it returns the least
// value allowed, so that a decoder need only check once, at the end.
type scanner struct {
	rest []byte
	err  error
}

func (s *scanner) fail(err error) {
	if s.err == nil {
		s.err = err
	}
	s.rest = nil
}

// number reads an unsigned LEB128 in [least, most].
func (s *scanner) number(what string, least, most int64) int64 {
	v, n := binary.Uvarint(s.rest)
	switch {
	case n <= 0:
		s.fail(fmt.Errorf("it ends inside a %s", what))
	case most < least || v < uint64(least) || v > uint64(most):
		s.fail(fmt.Errorf("%s %d is not between %d and %d", what, v, least, most))
	default:
		s.rest = s.rest[n:]
		return int64(v)
	}
	return least
}

// count reads the length of a list whose items take at least size bytes each.
func (s *scanner) count(what string, size, most int) int {
	return int(s.number(what+" count", 0, int64(min(most, len(s.rest)/size))))
}

func (s *scanner) fill(out []byte) {
	if len(s.rest) < len(out) {
		s.fail(errors.New("it ends inside an identifier"))
		return
	}
	s.rest = s.rest[copy(out, s.rest):]
}

func (s *scanner) finish() error {
	if s.err == nil && len(s.rest) > 0 {
		return fmt.Errorf("%d bytes follow its end", len(s.rest))
	}
	return s.err
}

// appendIdentity appends the part of a chunk that belongs to the hash chain.
func appendIdentity(out []byte, c *Chunk) []byte {
	return appendNumbers(append(out, c.Digest[:]...), c.Size)
}

func (s *scanner) identity(c *Chunk) {
	s.fill(c.Digest[:])
	c.Size = uint32(s.number("chunk size", 1, MaxChunk))
}

// packList numbers packs in the order of their first use.
type packList struct {
	ids     []PackID
	numbers map[PackID]int
}

func (l *packList) number(id PackID) int {
	n, ok := l.numbers[id]
	if !ok {
		if l.numbers == nil {
			l.numbers = map[PackID]int{}
		}
		n = len(l.ids)
		l.numbers[id] = n
		l.ids = append(l.ids, id)
	}
	return n
}

func (l *packList) appendTo(out []byte) []byte {
	out = appendNumbers(out, len(l.ids))
	for _, id := range l.ids {
		out = append(out, id[:]...)
	}
	return out
}

func (s *scanner) packs() []PackID {
	ids := make([]PackID, s.count("pack", len(PackID{}), len(s.rest)))
	for i := range ids {
		s.fill(ids[i][:])
	}
	return ids
}

// appendLocation appends where c lies. The offset is 0 if c directly follows
// previous, which may be nil.
func (l *packList) appendLocation(out []byte, c, previous *Chunk) []byte {
	offset := c.Offset
	if previous != nil && previous.Pack == c.Pack && previous.Offset+previous.Stored == offset {
		offset = 0
	}
	return appendNumbers(out, uint32(l.number(c.Pack)), offset, c.Stored)
}

func (s *scanner) location(packs []PackID, c, previous *Chunk) {
	n := s.number("pack number", 0, int64(len(packs)-1))
	c.Offset = uint32(s.number("pack offset", 0, maxPack))
	c.Stored = uint32(s.number("stored size", 1, int64(c.Size)))
	if s.err != nil {
		return
	}
	c.Pack = packs[n]
	if c.Offset == 0 && previous != nil {
		c.Offset = previous.Offset + previous.Stored
	}
}
