package extfs

import (
	"context"
	"fmt"
	"sort"
)

const (
	maxRuns        = 1 << 20 // of one file
	maxExtentDepth = 5
	// A longer extent than this has been allocated and not written.
	maxWritten = 32768
)

// Run is a stretch of a file that lies on the disk in one piece. Its numbers are bytes.
type Run struct{ Offset, Length, Address int64 }

// End is the offset after it.
func (r Run) End() int64 { return r.Offset + r.Length }

// Content is the data of a file. What no run covers is zeros.
type Content struct {
	Size int64
	Runs []Run // ascending and disjoint, below Size

	fs   *FS
	next int64 // the first block that may yet be mapped
}

// Content reads where a file's data lies.
func (f *FS) Content(ctx context.Context, n *Inode) (*Content, error) {
	c := &Content{Size: n.Size, fs: f}
	var err error
	switch {
	case n.flags&(flagEncrypted|flagInline) != 0:
		err = damaged("encrypted files and inline data are not supported")
	case n.flags&flagExtents != 0:
		err = c.addExtents(ctx, n.blockMap[:], -1)
	default:
		err = c.addBlockMap(ctx, n.blockMap[:])
	}
	if err != nil {
		return nil, fmt.Errorf("inode %d: %w", n.Number, err)
	}
	return c, nil
}

// add maps count blocks of the file, which must come after all before.
func (c *Content) add(logical, count, block int64, written bool) error {
	f := c.fs
	if logical < c.next || count == 0 || block <= 0 || block > f.blocks-count {
		return damaged("its extents overlap, or lie outside the disk")
	}
	c.next = logical + count
	r := Run{Offset: logical * f.blockSize, Address: block * f.blockSize}
	r.Length = min(count*f.blockSize, c.Size-r.Offset)
	switch last := len(c.Runs) - 1; {
	case !written || r.Length <= 0:
	case last >= 0 && c.Runs[last].End() == r.Offset && c.Runs[last].Address+c.Runs[last].Length == r.Address:
		c.Runs[last].Length += r.Length
	case len(c.Runs) == maxRuns:
		return fmt.Errorf("%w: it is in over %d pieces", ErrLimit, maxRuns)
	default:
		c.Runs = append(c.Runs, r)
	}
	return nil
}

// addExtents takes a node of an extent tree, which must have the given depth unless that is -1.
func (c *Content) addExtents(ctx context.Context, node []byte, wantDepth int) error {
	const size = 12
	count, depth := int(le.Uint16(node[2:])), int(le.Uint16(node[6:]))
	if le.Uint16(node) != 0xf30a || count >= len(node)/size || depth > maxExtentDepth || wantDepth >= 0 && depth != wantDepth {
		return damaged("its extent tree is malformed")
	}
	for i := range count {
		e := node[size*(i+1):]
		var err error
		if length := int64(le.Uint16(e[4:])); depth == 0 {
			err = c.add(int64(le.Uint32(e)), (length-1)%maxWritten+1, int64(le.Uint16(e[6:]))<<32|int64(le.Uint32(e[8:])), length <= maxWritten)
		} else if e, err = c.fs.metadata(ctx, int64(le.Uint16(e[8:]))<<32|int64(le.Uint32(e[4:]))); err == nil {
			err = c.addExtents(ctx, e, depth-1)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addBlockMap takes twelve direct pointers, and one each of one to three levels.
func (c *Content) addBlockMap(ctx context.Context, pointers []byte) error {
	var logical int64
	for i, span := 0, int64(1); i < len(pointers)/4; i++ {
		if i >= 12 {
			span *= c.fs.blockSize / 4
		}
		if err := c.addPointer(ctx, int64(le.Uint32(pointers[4*i:])), logical, span); err != nil {
			return err
		}
		logical += span
	}
	return nil
}

func (c *Content) addPointer(ctx context.Context, block, logical, span int64) error {
	switch {
	case block == 0 || logical*c.fs.blockSize >= c.Size:
		return nil
	case span == 1:
		return c.add(logical, 1, block, true)
	}
	pointers, err := c.fs.metadata(ctx, block)
	span /= c.fs.blockSize / 4
	for i := int64(0); err == nil && i < c.fs.blockSize/4; i++ {
		err = c.addPointer(ctx, int64(le.Uint32(pointers[4*i:])), logical+i*span, span)
	}
	return err
}

// From returns the runs that end after an offset.
func (c *Content) From(off int64) []Run {
	return c.Runs[sort.Search(len(c.Runs), func(i int) bool { return c.Runs[i].End() > off }):]
}

// ReadAt fills p, which must end within the file.
func (c *Content) ReadAt(ctx context.Context, p []byte, off int64) error {
	clear(p)
	end := off + int64(len(p))
	for _, r := range c.From(off) {
		if r.Offset >= end {
			break
		}
		from, to := max(off, r.Offset), min(end, r.End())
		if err := c.fs.read(ctx, p[from-off:to-off], r.Address+from-r.Offset); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// InPlace reports whether the journal overrides none of a stretch of the disk.
func (f *FS) InPlace(address, length int64) bool {
	for block := address / f.blockSize; len(f.journal) > 0 && block*f.blockSize < address+length; block++ {
		if _, ok := f.journal[block]; ok {
			return false
		}
	}
	return true
}
