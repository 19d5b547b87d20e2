package repo

import (
	"context"
	"slices"
	"sort"
)

// Range is a part of a volume.
type Range struct{ Offset, Length int64 }

// End is the first offset past the range.
func (r Range) End() int64 { return r.Offset + r.Length }

// Stack.Chunks looks no further than this.
const (
	maxAheadPages  = cachedPages / 2
	maxAheadChunks = 1 << 15
)

// Chunks lists the chunks that reading sorted ranges would need, and reads the
// index pages of all layers for that in one round. It is meant for prefetching:
// it may list a chunk twice, and stops at 32,768.
func (s *Stack) Chunks(ctx context.Context, ranges []Range) ([]Chunk, error) {
	if parts := s.pageParts(ranges); len(parts) > 0 {
		if _, err := s.reader.src.ReadChunks(ctx, parts); err != nil {
			return nil, err
		}
	}
	var chunks []Chunk
	for _, r := range ranges {
		for e, err := range s.Extents(ctx, r.Offset, r.Length) {
			if err != nil {
				return nil, err
			}
			if e.Chunk == nil {
				continue
			}
			if chunks = append(chunks, *e.Chunk); len(chunks) == maxAheadChunks {
				return chunks, nil
			}
		}
	}
	return chunks, nil
}

// pageParts returns the chunks of the pages that overlap sorted ranges and are
// not yet decoded.
func (s *Stack) pageParts(ranges []Range) (parts []Chunk) {
	for _, placed := range slices.Backward(s.layers) {
		pages := placed.Load().pages
		for _, r := range ranges {
			pages = pages[sort.Search(len(pages), func(i int) bool { return pages[i].end > r.Offset }):]
			for ; len(pages) > 0 && pages[0].start < r.End() && len(parts) < 2*maxAheadPages; pages = pages[1:] {
				if p := &pages[0]; !s.reader.pages.Contains(pageKey{p.index.Digest, p.locations.Digest}) {
					parts = append(parts, p.index, p.locations)
				}
			}
		}
	}
	return parts
}
