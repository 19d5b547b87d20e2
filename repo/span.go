package repo

import (
	"cmp"
	"slices"
)

// span is the positions from start up to end.
type span struct{ start, end int64 }

// mergeSpans sorts spans in place, and joins those that touch or overlap.
func mergeSpans(spans []span) []span {
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	merged := spans[:0]
	for _, s := range spans {
		merged = appendSpan(merged, s)
	}
	return merged
}

// appendSpan joins s to the last span if it starts within it or at its end.
func appendSpan(spans []span, s span) []span {
	if n := len(spans) - 1; n >= 0 && spans[n].start <= s.start && s.start <= spans[n].end {
		spans[n].end = max(spans[n].end, s.end)
		return spans
	}
	return append(spans, s)
}
