package repo

import (
	"bytes"
	"cmp"
	"context"
	"sync"
)

const (
	// diffGap is the fewest equal bytes that part two differences.
	diffGap = 512
	// diffBatch is how many bytes of each volume are read at once.
	diffBatch = 8 << 20
)

// Difference is a range that starts and ends with a byte that differs, and holds
// no 512 equal bytes in a row.
type Difference struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
	// Changed counts the bytes in it that differ.
	Changed int64 `json:"changed"`
}

// Diff returns the differences between two volumes, in order. The answer depends
// only on the bytes, and the shorter volume counts as ending in zeros. It reads
// no index page that the two share unless a change lies over it, and no data
// where both map the same part of an equal chunk, or of equal remote layers.
func (rd *Reader) Diff(ctx context.Context, a, b Volume) ([]Difference, error) {
	var sides [2]diffSide
	for i, v := range [2]Volume{a, b} {
		stack, err := rd.Volume(ctx, v)
		if err != nil {
			return nil, err
		}
		sides[i] = diffSide{stack, &Chunk{}}
		for _, l := range v.Remote {
			sides[i].foreign.Digest = Sum(append(sides[i].foreign.Digest[:], l.Digest...))
		}
	}
	d := differ{sides: sides}
	err := d.run(ctx)
	if missing(err) && cmp.Or(sides[0].reloadPlacements(ctx), sides[1].reloadPlacements(ctx)) == nil {
		d = differ{sides: sides} // the chunks may have moved to other packs
		err = d.run(ctx)
	}
	if err != nil {
		return nil, err
	}
	return d.found, nil
}

// diffSide is one of the two volumes.
type diffSide struct {
	*Stack
	// foreign stands for all its remote layers as one chunk, whose digest tells
	// them from others.
	foreign *Chunk
}

func (d *differ) run(ctx context.Context) error {
	s, other := d.sides[0], d.sides[1]
	suspects := []span{{min(s.size, other.size), max(s.size, other.size)}}
	if s.foreign.Digest != other.foreign.Digest {
		suspects[0].start = 0
	}
	for i, side := range d.sides {
		own, err := side.mappedOtherwise(ctx, d.sides[1-i].Stack)
		if err != nil {
			return err
		}
		suspects = append(suspects, own...)
	}
	for _, suspect := range mergeSpans(suspects) {
		err := s.cover(ctx, suspect, func(a Extent) error {
			return other.cover(ctx, span{a.Offset, a.End()}, func(b Extent) error {
				return d.add(ctx, a.clip(b.Offset, b.End()), b)
			})
		})
		if err != nil {
			return err
		}
	}
	return d.compare(ctx)
}

// mappedOtherwise returns what s maps in pages that other does not have at the
// same level and place.
func (s *Stack) mappedOtherwise(ctx context.Context, other *Stack) ([]span, error) {
	var mu sync.Mutex
	var spans []span
	for level := range s.layers {
		l := s.layers[level].Load()
		theirs := map[int64]Digest{}
		if level < len(other.layers) {
			for _, ref := range other.layers[level].Load().pages {
				theirs[ref.start] = ref.index.Digest
			}
		}
		err := forEach(ctx, len(l.pages), requests, func(ctx context.Context, n int) error {
			ref := &l.pages[n]
			if theirs[ref.start] == ref.index.Digest {
				return nil
			}
			p, err := s.reader.page(ctx, l, n)
			if err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			for _, e := range p.extents {
				spans = appendSpan(spans, span{ref.start + e.Offset, ref.start + e.End()})
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return spans, nil
}

// cover visits extents that fill a span without gaps, also past the volume's end.
func (s diffSide) cover(ctx context.Context, within span, visit func(Extent) error) error {
	return s.partition(ctx, within.start, within.end, visit, func(at, to int64) error {
		zerosUpTo := func(end int64) error {
			if at == end {
				return nil
			}
			return visit(Extent{Offset: at, Length: end - at})
		}
		if s.remote == nil || at >= s.size {
			return zerosUpTo(to)
		}
		for start, end := range s.remote.Data(at, min(to, s.size)) {
			err := zerosUpTo(start)
			for at = start; at < end && err == nil; at = min(end, at+diffBatch) {
				err = visit(Extent{Offset: at, Length: min(end-at, diffBatch), Chunk: s.foreign, Skip: at})
			}
			if err != nil {
				return err
			}
		}
		return zerosUpTo(to)
	})
}

// read fills p from extents whose offsets are positions in it.
func (s diffSide) read(ctx context.Context, p []byte, extents []Extent) error {
	var own, foreign []Extent
	for _, e := range extents {
		if e.Chunk == s.foreign {
			foreign = append(foreign, e)
		} else {
			own = append(own, e)
		}
	}
	if err := s.fill(ctx, p, 0, own); err != nil {
		return err
	}
	return forEach(ctx, len(foreign), requests, func(ctx context.Context, i int) error {
		return s.remote.ReadAt(ctx, p[foreign[i].Offset:foreign[i].End()], foreign[i].Skip)
	})
}

// differ gathers the ranges that digests leave open, and compares their bytes.
type differ struct {
	sides   [2]diffSide
	found   []Difference
	open    []span      // of the volumes; the buffers hold them back to back
	extents [2][]Extent // with offsets in the buffers
	buffers [2][]byte
	filled  int64
}

// add takes the two volumes' extents for one range.
func (d *differ) add(ctx context.Context, a, b Extent) error {
	if a.Chunk == nil && b.Chunk == nil || a.Chunk != nil && b.Chunk != nil && a.Chunk.Digest == b.Chunk.Digest && a.Skip == b.Skip {
		return nil
	}
	if d.filled+a.Length > diffBatch || len(d.open) == maxPageExtents {
		if err := d.compare(ctx); err != nil {
			return err
		}
	}
	d.open = append(d.open, span{a.Offset, a.End()})
	for side, e := range [2]Extent{a, b} {
		if e.Offset = d.filled; e.Chunk != nil {
			d.extents[side] = append(d.extents[side], e)
		}
	}
	d.filled += a.Length
	return nil
}

func (d *differ) compare(ctx context.Context) error {
	err := forEach(ctx, 2, 2, func(ctx context.Context, side int) error {
		if d.buffers[side] == nil {
			d.buffers[side] = make([]byte, diffBatch)
		}
		return d.sides[side].read(ctx, d.buffers[side][:d.filled], d.extents[side])
	})
	if err != nil {
		return err
	}
	a, b := d.buffers[0], d.buffers[1]
	for _, s := range d.open {
		for at := s.start; at < s.end; {
			n := min(s.end-at, diffGap)
			if !bytes.Equal(a[:n], b[:n]) {
				d.note(at, a[:n], b[:n])
			}
			at, a, b = at+n, a[n:], b[n:]
		}
	}
	d.open, d.extents, d.filled = nil, [2][]Extent{}, 0
	return nil
}

// note takes at most diffGap bytes from offset at, some of which differ.
func (d *differ) note(at int64, a, b []byte) {
	var first, last, changed int64
	for i := range a {
		if a[i] != b[i] {
			if changed++; changed == 1 {
				first = at + int64(i)
			}
			last = at + int64(i)
		}
	}
	if n := len(d.found) - 1; n < 0 || first-(d.found[n].Offset+d.found[n].Length) >= diffGap {
		d.found = append(d.found, Difference{Offset: first})
	}
	current := &d.found[len(d.found)-1]
	current.Length, current.Changed = last+1-current.Offset, current.Changed+changed
}
