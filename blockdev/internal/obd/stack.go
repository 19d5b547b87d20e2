package obd

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"golang.org/x/sync/errgroup"

	"aenv/blockdev/internal/lsmt"
)

const (
	// MaxLayers is the most layers in a stack, here as upstream.
	MaxLayers = 255
	// MaxExtents bounds the indexes of a stack, and so their memory.
	MaxExtents = 1 << 23

	parallelReads = 8
)

// Stack is layers, lowest first. The highest that maps a byte decides it.
type Stack []*Layer

// Size is the size of the device: that of the highest layer that states one.
func (s Stack) Size() (int64, error) {
	for i := len(s) - 1; i >= 0; i-- {
		if s[i].Size != 0 {
			return s[i].Size, nil
		}
	}
	return 0, errors.New("no overlaybd layer gives the device a size")
}

// piece is a range of the device that is contiguous in one layer's data.
type piece struct {
	layer *Layer
	lsmt.Extent
}

// walk yields the visible data in [from, to), in order, until yield returns false.
func (s Stack) walk(from, to int64, yield func(piece) bool) bool {
	if len(s) == 0 || from >= to {
		return true
	}
	top, below := s[len(s)-1], s[:len(s)-1]
	for _, e := range top.from(from) {
		if e.Offset >= to {
			break
		}
		start, end := max(e.Offset, from), min(e.Offset+e.Length, to)
		if !below.walk(from, start, yield) {
			return false
		}
		visible := lsmt.Extent{Offset: start, Length: end - start, FileOffset: e.FileOffset + start - e.Offset}
		if e.FileOffset != lsmt.Zeroed && !yield(piece{top, visible}) {
			return false
		}
		from = end
	}
	return below.walk(from, to, yield)
}

// Data yields in order the start and end of each part of [from, to) that has data.
func (s Stack) Data(from, to int64) iter.Seq2[int64, int64] {
	return func(yield func(from, to int64) bool) {
		s.walk(from, to, func(p piece) bool { return yield(p.Offset, p.Offset+p.Length) })
	}
}

// ReadAt fills all of p, with zeros where no layer has data, or fails.
func (s Stack) ReadAt(ctx context.Context, p []byte, off int64) error {
	clear(p)
	var pieces []piece
	s.walk(off, off+int64(len(p)), func(next piece) bool {
		if n := len(pieces) - 1; n >= 0 && pieces[n].continuedBy(next) {
			pieces[n].Length += next.Length
		} else {
			pieces = append(pieces, next)
		}
		return true
	})
	if len(pieces) == 1 {
		return pieces[0].read(ctx, p, off)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelReads)
	for _, piece := range pieces {
		group.Go(func() error { return piece.read(ctx, p, off) })
	}
	return group.Wait()
}

func (p piece) continuedBy(next piece) bool {
	return p.layer == next.layer && p.Offset+p.Length == next.Offset && p.FileOffset+p.Length == next.FileOffset
}

// read fills the piece's part of buf, which stands for the device from off.
func (p piece) read(ctx context.Context, buf []byte, off int64) error {
	if err := p.layer.Read(ctx, buf[p.Offset-off:][:p.Length], p.FileOffset); err != nil {
		return fmt.Errorf("at byte %d of the device: %w", p.Offset, err)
	}
	return nil
}
