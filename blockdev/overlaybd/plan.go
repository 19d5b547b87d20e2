package overlaybd

import (
	"context"
	"errors"
	"fmt"

	"aenv/blockdev/internal/lsmt"
)

const (
	// maxEntries is upstream's 1,000,000, less what padding to 256 may add.
	maxEntries = 1_000_000 / 256 * 256
	// maxGap is the widest gap that is filled in to save an entry.
	maxGap = 256 << 10
	// fileBlock is the grain of a lowest layer. A file's last block is mapped only
	// in part, and filling it in joins the file to the next.
	fileBlock = 4096
)

var errTooMany = errors.New("too many entries")

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// plan returns the layer's extents, aligned to sectors. If they take more than
// limit entries, it fills in ever wider gaps with what shows through there.
func (s layerSource) plan(ctx context.Context, limit int64) ([]lsmt.Extent, error) {
	for gap := int64(0); gap <= maxGap; gap = max(4*gap, fileBlock) {
		p := planner{size: s.size(), gap: gap, limit: limit}
		if err := s.scan(ctx, &p); !errors.Is(err, errTooMany) {
			return p.extents, err
		}
	}
	return nil, fmt.Errorf("the data is too scattered for an overlaybd layer: it needs over %d index entries, even with gaps of %d KiB filled in",
		limit, maxGap>>10)
}

func (s layerSource) scan(ctx context.Context, p *planner) error {
	if s.own == nil {
		return s.view.Data(ctx, func(from, to int64) error { return p.data(from, to, fileBlock) })
	}
	for e, err := range s.own.Extents(ctx, 0, s.own.Size()) {
		switch {
		case err != nil:
		case e.Chunk != nil:
			err = p.data(e.Offset, e.End(), lsmt.Sector)
		default:
			err = p.zeros(e.Offset, e.End())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// planner takes ranges of bytes in ascending order.
type planner struct {
	size, gap, limit int64
	extents          []lsmt.Extent
	entries          int64
}

// data widens a range to the grain.
func (p *planner) data(from, to, grain int64) error {
	if from == to {
		return nil
	}
	return p.add(from/grain*grain, min(roundUp(to, grain), p.size), 0, p.gap)
}

// zeros stores as data the sectors that a range covers only in part.
func (p *planner) zeros(from, to int64) error {
	start, end := roundUp(from, lsmt.Sector), to/lsmt.Sector*lsmt.Sector
	if end-start <= p.gap {
		return p.data(from, to, lsmt.Sector)
	}
	return errors.Join(p.data(from, start, lsmt.Sector), p.add(start, end, lsmt.Zeroed, 0), p.data(end, to, lsmt.Sector))
}

// add extends the last extent if that is of the same kind and ends within gap.
func (p *planner) add(from, to, kind, gap int64) error {
	if n := len(p.extents) - 1; n >= 0 {
		if last := p.extents[n]; last.FileOffset == kind && from-(last.Offset+last.Length) <= gap {
			from, p.extents, p.entries = last.Offset, p.extents[:n], p.entries-lsmt.Entries(last.Length)
		}
	}
	p.extents = append(p.extents, lsmt.Extent{Offset: from, Length: to - from, FileOffset: kind})
	if p.entries += lsmt.Entries(to - from); p.entries > p.limit {
		return errTooMany
	}
	return nil
}
