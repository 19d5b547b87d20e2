package repo

import "bytes"

const (
	// blockSize is the grain at which zeros are found.
	blockSize = 4096
	// pageBatch pages are stored side by side, so that one request reads them.
	pageBatch = 64
)

var zeroBlock [blockSize]byte

// LayerWriter builds one layer from extents in ascending order.
type LayerWriter struct {
	// Bottom says that nothing will lie below this layer, so zeros become holes.
	Bottom bool

	writer  *Writer
	end     int64
	extents []Extent // of the open page
	placer  pagePlacer
}

// NewLayer starts a layer.
func (w *Writer) NewLayer() *LayerWriter {
	return &LayerWriter{writer: w, placer: pagePlacer{writer: w}}
}

// Add appends an extent. Its chunk comes from this Writer's Put, from a Stack
// of the same repository, or from a pack that Rely has accepted.
func (l *LayerWriter) Add(e Extent) error {
	switch {
	case e.Offset < l.end:
		return errorf(ErrInvalid, "the extent at %d is out of order: the layer has reached %d", e.Offset, l.end)
	case e.Length <= 0 || e.Length > MaxVolume-e.Offset:
		return errorf(ErrInvalid, "an extent of %d bytes at %d does not fit a volume of 16 TiB", e.Length, e.Offset)
	case e.Chunk != nil && (e.Skip < 0 || e.Skip > int64(e.Chunk.Size)-e.Length):
		return errorf(ErrInvalid, "the extent at %d reaches outside its chunk", e.Offset)
	}
	l.end = e.End()
	if e.Chunk == nil && l.Bottom {
		return nil
	}
	if n := len(l.extents); n > 0 {
		if last := &l.extents[n-1]; continues(*last, e) {
			last.Length += e.Length
			return nil
		} else if endsPage(*last, n) {
			if err := l.cutPage(); err != nil {
				return err
			}
		}
	}
	l.extents = append(l.extents, e)
	return nil
}

// continues reports whether one extent can stand for a and b.
func continues(a, b Extent) bool {
	if a.End() != b.Offset || (a.Chunk == nil) != (b.Chunk == nil) {
		return false
	}
	return a.Chunk == nil || a.Chunk.Digest == b.Chunk.Digest && a.Skip+a.Length == b.Skip
}

// Write appends data. It cuts chunks at multiples of MaxChunk in the volume and
// around blocks of zeros, which become zero extents.
func (l *LayerWriter) Write(off int64, data []byte) error {
	if off < l.end {
		return errorf(ErrInvalid, "the data at %d is out of order: the layer has reached %d", off, l.end)
	}
	if err := l.writer.learnAround(off, off+int64(len(data))); err != nil {
		return err
	}
	for len(data) > 0 {
		n, zeros := nextRun(off, data)
		e := Extent{Offset: off, Length: int64(n)}
		if !zeros {
			var err error
			if e.Chunk, err = l.writer.Put(data[:n]); err != nil {
				return err
			}
		}
		if err := l.Add(e); err != nil {
			return err
		}
		off, data = off+int64(n), data[n:]
	}
	return nil
}

// nextRun measures the leading blocks of data that are all zeros, or all not, up
// to the next chunk boundary.
func nextRun(off int64, data []byte) (n int, zeros bool) {
	data = data[:min(len(data), int(MaxChunk-off%MaxChunk))]
	for n < len(data) {
		block := data[n:min(len(data), n+int(blockSize-(off+int64(n))%blockSize))]
		empty := bytes.Equal(block, zeroBlock[:len(block)])
		if n > 0 && empty != zeros {
			break
		}
		n, zeros = n+len(block), empty
	}
	return n, zeros
}

func (l *LayerWriter) cutPage() error {
	ref := pageRef{start: l.extents[0].Offset, end: l.extents[len(l.extents)-1].End(), extents: int64(len(l.extents))}
	for _, e := range l.extents {
		if e.Chunk != nil {
			ref.bytes += e.Length
		}
	}
	index, chunks := encodeIndex(l.extents)
	l.extents = l.extents[:0]
	return l.placer.add(ref, index, chunks)
}

// Finish returns the layer's digest, which depends only on its extents and their
// bytes. The layer is stored by the Writer's next Flush or Commit.
func (l *LayerWriter) Finish() (Digest, error) {
	if len(l.extents) > 0 {
		if err := l.cutPage(); err != nil {
			return Digest{}, err
		}
	}
	if err := l.placer.store(); err != nil {
		return Digest{}, err
	}
	return l.placer.finish(encodeRoot(l.placer.pages)), nil
}

// pagePlacer stores a layer's pages and gathers its placement.
type pagePlacer struct {
	writer  *Writer
	pages   []pageRef
	waiting []waitingPage // the last of pages, not yet stored
	packs   packList
}

type waitingPage struct {
	index  []byte
	chunks []*Chunk
}

func (p *pagePlacer) add(ref pageRef, index []byte, chunks []*Chunk) error {
	p.pages = append(p.pages, ref)
	if p.waiting = append(p.waiting, waitingPage{index, chunks}); len(p.waiting) < pageBatch {
		return nil
	}
	return p.store()
}

func (p *pagePlacer) store() error {
	p.writer.packer.settle()
	var parts []*Chunk
	for _, page := range p.waiting {
		for _, c := range page.chunks {
			if c.Stored == 0 {
				return errorf(ErrInvalid, "chunk %s belongs to another writer", c.Digest.Short())
			}
			p.packs.number(c.Pack)
		}
		for _, data := range [][]byte{page.index, encodeLocations(page.chunks)} {
			c, err := p.writer.Put(data)
			if err != nil {
				return err
			}
			parts = append(parts, c)
		}
	}
	p.writer.packer.settle()
	for i := range p.waiting {
		ref := &p.pages[len(p.pages)-len(p.waiting)+i]
		ref.index, ref.locations = *parts[2*i], *parts[2*i+1]
	}
	p.waiting = nil
	return nil
}

// finish hands the layer, all of whose pages are stored, to the Writer.
func (p *pagePlacer) finish(root []byte) Digest {
	l := &layer{digest: Sum(root), root: root, pages: p.pages, packs: p.packs.ids}
	p.writer.layers = append(p.writer.layers, l)
	return l.digest
}
