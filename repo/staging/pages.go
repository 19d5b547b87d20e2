package staging

import (
	"bytes"
	"context"
	"hash/maphash"

	"aenv/repo"
)

const (
	// PageSize is the grain at which equal data is found, in memory and on disks.
	PageSize = 4096
	// maxPages bounds the different pages of one volume that a commit compares, at
	// about 64 bytes each. Any more are stored as they are.
	maxPages = 1 << 20
)

var (
	zeroPage [PageSize]byte
	seed     = maphash.MakeSeed() // keeps guests from choosing their pages' sums
)

func sumOf(data []byte) uint64 { return maphash.Bytes(seed, data) }

// page is the first page of an upload that has some sum. A sum only suggests a
// match: nothing is shared until its bytes have been compared.
type page struct {
	off   int64
	chunk *repo.Chunk // holds its bytes from skip; nil until one is known
	skip  int64
}

func wholePages(off int64, span []byte) bool { return (off|int64(len(span)))%PageSize == 0 }

func isZero(data []byte) bool { return bytes.Equal(data, zeroPage[:]) }

// scan notes the pages of the upload, except those that its disks have.
func (u *upload) scan(ctx context.Context, pace *pacer) error {
	u.pages = map[uint64]page{}
	return u.walk(ctx, pace, func(off int64, span []byte) error {
		for at := 0; at < len(span) && wholePages(off, span) && len(u.pages) < maxPages; at += PageSize {
			if data := span[at : at+PageSize]; !isZero(data) {
				if sum := sumOf(data); u.holder(sum) == nil {
					u.pages[sum] = page{off: off + int64(at)}
				}
			}
		}
		return nil
	})
}

// holder returns the upload, u or one of its disks, that has a page with the sum.
func (u *upload) holder(sum uint64) *upload {
	if _, ok := u.pages[sum]; ok {
		return u
	}
	for _, disk := range u.disks {
		if _, ok := disk.pages[sum]; ok {
			return disk
		}
	}
	return nil
}

// holds reports whether the page at off has these bytes.
func (u *upload) holds(off int64, data []byte) bool {
	var buf [PageSize]byte
	var room [8]Piece
	for _, p := range Plan(room[:0], u.files, off, off+PageSize) {
		if p.File == nil || p.File.Read(buf[p.From-off:p.To-off], p.From) != nil {
			return false
		}
	}
	return bytes.Equal(buf[:], data)
}

// match gives a stored chunk to the pages that it holds, and counts them. A file's
// last chunk may end within a page, which goes on with zeros.
func (u *upload) match(c repo.Chunk, plain []byte) (n int) {
	for skip := 0; skip < len(plain); skip += PageSize {
		data := plain[skip:min(len(plain), skip+PageSize)]
		if len(data) < PageSize {
			data = append(bytes.Clone(data), zeroPage[len(data):]...)
		}
		sum := sumOf(data)
		if p, ok := u.pages[sum]; ok && p.chunk == nil && u.holds(p.off, data) {
			u.pages[sum] = page{p.off, &c, int64(skip)}
			n++
		}
	}
	return n
}

// stored returns a place where the page at off is stored already, if it knows one.
func (u *upload) stored(sum uint64, off int64, data []byte) (page, bool) {
	holder := u.holder(sum)
	if holder == nil {
		return page{}, false
	}
	p := holder.pages[sum]
	return p, p.chunk != nil && (holder == u && p.off == off || holder.holds(p.off, data))
}

// writePages adds a span to the layer, and stores only the pages that are new.
func (u *upload) writePages(w *repo.Writer, layer *repo.LayerWriter, off int64, span []byte) error {
	var fresh []uint64 // the sums of the new pages just before at
	putFresh := func(at int) error {
		if len(fresh) == 0 {
			return nil
		}
		from := at - len(fresh)*PageSize
		c, err := w.Put(span[from:at])
		if err != nil {
			return err
		}
		for i, sum := range fresh {
			if p, ok := u.pages[sum]; ok && p.off == off+int64(from+i*PageSize) {
				u.pages[sum] = page{p.off, c, int64(i * PageSize)}
			}
		}
		if len(u.loans) < maxLoans {
			u.loans = append(u.loans, loan{c, fresh})
		}
		fresh = nil
		return layer.Add(repo.Extent{Offset: off + int64(from), Length: int64(at - from), Chunk: c})
	}
	for at := 0; at < len(span); at += PageSize {
		data, e := span[at:at+PageSize], repo.Extent{Offset: off + int64(at), Length: PageSize}
		if !isZero(data) {
			sum := sumOf(data)
			p, ok := u.stored(sum, e.Offset, data)
			if !ok {
				fresh = append(fresh, sum)
				continue
			}
			e.Chunk, e.Skip, e.Length = p.chunk, p.skip, min(PageSize, int64(p.chunk.Size)-p.skip)
		}
		if err := putFresh(at); err != nil {
			return err
		}
		err := layer.Add(e)
		if err == nil && e.Length < PageSize {
			err = layer.Add(repo.Extent{Offset: e.End(), Length: PageSize - e.Length})
		}
		if err != nil {
			return err
		}
	}
	return putFresh(len(span))
}
