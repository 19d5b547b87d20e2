package tree

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"slices"

	"aenv/blockdev/image/internal/cut"
	"aenv/repo"
)

// A layer is stored as two byte streams. Its contents are its regular files end
// to end. Its listing is a record for each entry, of uvarints and of strings
// that a uvarint length precedes:
//
//	path | type+perm | uid | gid | sec | nsec | size | major | minor | target | count | count × (name | value)
//
// Records hold no offsets, so equal runs of files give equal bytes in any layer.

const listingChunk = 32 << 10

// Listing yields the listing of entries in chunks, cut where their paths decide.
// Each is valid until the next.
func Listing(entries []Entry) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		var buf []byte
		before := make([]int64, len(entries)+1)
		ranks := make([]uint64, len(entries))
		for i, e := range entries {
			buf = appendRecord(buf[:0], e)
			before[i+1], ranks[i] = before[i]+int64(len(buf)), cut.Hash(0, e.Path)
		}
		fits := func(lo, hi int) bool { return before[hi]-before[lo] <= listingChunk }
		for lo, hi := range cut.Ranges(len(entries), func(i int) uint64 { return ranks[i] }, fits) {
			buf = buf[:0]
			for _, e := range entries[lo:hi] {
				buf = appendRecord(buf, e)
			}
			for chunk := range slices.Chunk(buf, repo.MaxChunk) {
				if !yield(chunk) {
					return
				}
			}
		}
	}
}

func appendRecord(b []byte, e Entry) []byte {
	b = appendString(b, e.Path)
	for _, n := range [...]uint64{
		uint64(e.Type) | uint64(e.Perm), uint64(e.UID), uint64(e.GID),
		uint64(e.Sec), uint64(e.Nsec), uint64(e.Size), uint64(e.Major), uint64(e.Minor),
	} {
		b = binary.AppendUvarint(b, n)
	}
	b = binary.AppendUvarint(appendString(b, e.Target), uint64(len(e.Xattrs)))
	for _, x := range e.Xattrs {
		b = appendString(appendString(b, x.Name), x.Value)
	}
	return b
}

func appendString(b []byte, s string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// Contents returns the extents and the size of the entries' contents.
func Contents(entries []Entry) (extents []repo.Extent, size int64) {
	for _, e := range entries {
		for _, p := range e.Data {
			extents = append(extents, repo.Extent{Offset: size + p.Offset, Length: int64(p.Chunk.Size), Chunk: p.Chunk})
		}
		size += e.Size
	}
	return extents, size
}

var errListing = errors.New("malformed layer listing")

// ReadListing returns the entries that Listing and Contents were given.
func ReadListing(listing io.Reader, contents iter.Seq2[repo.Extent, error], budget *Budget) ([]Entry, error) {
	var entries []Entry
	for d := (decoder{r: bufio.NewReaderSize(listing, 1<<20)}); ; {
		if _, err := d.r.Peek(1); errors.Is(err, io.EOF) {
			return entries, attachContents(entries, contents)
		} else if err != nil {
			return nil, err
		}
		e := d.record()
		if d.err != nil {
			return nil, fmt.Errorf("record %d: %w", len(entries), d.err)
		}
		if err := budget.admit(e); err != nil {
			return nil, entryError(e.Path, err)
		}
		entries = append(entries, e)
	}
}

func attachContents(entries []Entry, contents iter.Seq2[repo.Extent, error]) error {
	var start, end int64 // of entries[0], and of the last extent
	for x, err := range contents {
		if err != nil {
			return err
		}
		for len(entries) > 0 && x.Offset >= start+entries[0].Size {
			start, entries = start+entries[0].Size, entries[1:]
		}
		offset := x.Offset - start
		if len(entries) == 0 || x.Offset < end || offset%repo.MaxChunk != 0 || x.Chunk == nil || x.Skip != 0 ||
			x.Length != int64(x.Chunk.Size) || x.Length != min(repo.MaxChunk, entries[0].Size-offset) {
			return fmt.Errorf("%w: contents at offset %d match no file", errListing, x.Offset)
		}
		entries[0].Data = append(entries[0].Data, Piece{offset, x.Chunk})
		end = x.Offset + x.Length
	}
	return nil
}

// decoder reads the fields of records, and zeros once it has failed.
type decoder struct {
	r   *bufio.Reader
	err error
}

func (d *decoder) record() Entry {
	e := Entry{d.string(MaxPath), &Inode{}}
	mode := d.number(math.MaxUint16)
	e.Type, e.Perm = Type(mode&^0o7777), uint16(mode&0o7777)
	e.UID, e.GID = uint32(d.number(math.MaxUint32-1)), uint32(d.number(math.MaxUint32-1))
	e.Sec, e.Nsec = int64(d.number(math.MaxUint64)), uint32(d.number(math.MaxUint32))
	if e.Type == Regular {
		e.Size = int64(d.number(MaxBytes))
	} else {
		d.number(0)
	}
	e.Major, e.Minor = uint32(d.number(math.MaxUint32)), uint32(d.number(math.MaxUint32))
	e.Target = d.string(MaxPath)
	room := MaxXattrBytes
	for range d.number(MaxXattrBytes) {
		name := d.string(room)
		x := Xattr{name, d.string(room - len(name))}
		if d.err == nil && len(e.Xattrs) > 0 && name <= e.Xattrs[len(e.Xattrs)-1].Name {
			d.err = errListing
		}
		e.Xattrs, room = append(e.Xattrs, x), room-len(x.Name)-len(x.Value)
	}
	return e
}

func (d *decoder) number(limit uint64) (n uint64) {
	if d.err == nil {
		n, d.err = binary.ReadUvarint(d.r)
	}
	if d.err == nil && n > limit {
		d.err = errListing
	}
	if d.err != nil {
		return 0
	}
	return n
}

func (d *decoder) string(limit int) string {
	b := make([]byte, d.number(uint64(limit)))
	if d.err == nil {
		_, d.err = io.ReadFull(d.r, b)
	}
	return string(b)
}
