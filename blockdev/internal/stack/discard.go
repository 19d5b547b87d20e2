package stack

import (
	"github.com/RoaringBitmap/roaring/v2"

	"aenv/blockdev/internal/lsmt"
	"aenv/repo"
)

const maxOutline = 1024

// Mark prepares for Discard, and returns ranges that cover the upper. It returns
// none if that holds fewer than least bytes, or, unless always is set, is as it was
// at the last mark.
func (s *Stack) Mark(mark uint64, least int64, always bool) (ranges []repo.Range) {
	s.gate.RLock()
	defer s.gate.RUnlock()
	if upper := s.top.Load().upper; upper != nil && upper.Bytes() >= least && (always || upper.Changed()) {
		upper.Mark(mark)
		for _, e := range upper.Outline(maxOutline) {
			ranges = append(ranges, repo.Range{Offset: e.Offset, Length: e.Length})
		}
	}
	return ranges
}

// Discard takes the whole blocks within the ranges out of the upper, except those
// written since the mark, and returns the room that this has freed.
func (s *Stack) Discard(mark uint64, ranges []repo.Range) (int64, error) {
	blocks := roaring.New()
	for _, r := range ranges {
		if r.Offset >= 0 && r.Offset < s.size && r.Length > 0 {
			blocks.AddRange(uint64((r.Offset+lsmt.Block-1)/lsmt.Block), uint64((r.Offset+min(r.Length, s.size-r.Offset))/lsmt.Block))
		}
	}
	s.gate.Lock()
	defer s.gate.Unlock()
	upper := s.top.Load().upper
	if upper == nil || s.closed {
		return 0, nil
	}
	before := upper.Bytes()
	err := upper.Discard(mark, blocks)
	return before - upper.Bytes(), err
}
