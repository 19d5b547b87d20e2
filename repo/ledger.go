package repo

import (
	"maps"
	"slices"
	"sync"
)

// ledger lays a store's objects out on one line, so that any set of chunks and
// objects is a list of spans. A position is an object's number, shifted by
// objectShift, plus an offset in it. It keeps four bytes for each distinct chunk.
type ledger struct {
	mu     sync.Mutex
	packs  map[PackID]int
	starts [][]uint32 // by object: its chunks' offsets, sorted; nil if it is no pack
}

const objectShift = 32

// object enters a layer or a manifest. Each is entered once.
func (l *ledger) object(size int) span {
	l.mu.Lock()
	defer l.mu.Unlock()
	start := int64(len(l.starts)) << objectShift
	l.starts = append(l.starts, nil)
	return span{start, start + int64(size)}
}

// chunks enters chunks, which may be known, and returns where they lie.
func (l *ledger) chunks(chunks []Chunk) []span {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.packs == nil {
		l.packs = map[PackID]int{}
	}
	var spans []span
	for _, c := range chunks {
		n, ok := l.packs[c.Pack]
		if !ok {
			n = len(l.starts)
			l.packs[c.Pack], l.starts = n, append(l.starts, nil)
		}
		if i, found := slices.BinarySearch(l.starts[n], c.Offset); !found {
			l.starts[n] = slices.Insert(l.starts[n], i, c.Offset)
		}
		start := int64(n)<<objectShift + int64(c.Offset)
		spans = appendSpan(spans, span{start, start + int64(c.Stored)})
	}
	return slices.Clone(mergeSpans(spans))
}

// cost returns the stored bytes of a span within one object. A chunk pays for its
// entry in the pack's table, and a pack's first chunk for its head and trailer,
// so the chunks of a pack add up to its size.
func (l *ledger) cost(s span) int64 {
	starts := l.starts[s.start>>objectShift]
	first, _ := slices.BinarySearch(starts, uint32(s.start))
	last, _ := slices.BinarySearch(starts, uint32(s.end))
	cost := s.end - s.start + int64(last-first)*packEntry
	if starts != nil && uint32(s.start) == uint32(len(packMagic)) {
		cost += int64(len(packMagic) + packTrailer)
	}
	return cost
}

// ledgerSums says how many bytes names need.
type ledgerSums struct {
	needed           int64 // by any name
	asked, onlyAsked int64 // by any of the names asked about, and by no others
	// before has, at each end of a span, the bytes before it that any name needs
	// and that just one does.
	before map[int64][2]int64
}

// tally sweeps the line once. needs returns the merged spans of each of n names,
// and whether it was asked about.
func (l *ledger) tally(n int, needs func(i int) (spans []span, asked bool)) ledgerSums {
	type count struct{ all, asked int32 }
	steps := map[int64]count{}
	for i := range n {
		spans, asked := needs(i)
		step := func(at int64, by int32) {
			c := steps[at]
			if c.all += by; asked {
				c.asked += by
			}
			steps[at] = c
		}
		for _, s := range spans {
			step(s.start, 1)
			step(s.end, -1)
		}
	}
	sums := ledgerSums{before: make(map[int64][2]int64, len(steps))}
	var names count
	var last, sole int64
	for _, at := range slices.Sorted(maps.Keys(steps)) {
		if names.all > 0 {
			cost := l.cost(span{last, at})
			sums.needed += cost
			if names.all == 1 {
				sole += cost
			}
			if names.asked > 0 {
				sums.asked += cost
			}
			if names.asked == names.all {
				sums.onlyAsked += cost
			}
		}
		sums.before[at] = [2]int64{sums.needed, sole}
		names, last = count{names.all + steps[at].all, names.asked + steps[at].asked}, at
	}
	return sums
}

// of returns the bytes of one name's spans, and those that only it needs.
func (s ledgerSums) of(spans []span) (stored, sole int64) {
	for _, sp := range spans {
		from, to := s.before[sp.start], s.before[sp.end]
		stored, sole = stored+to[0]-from[0], sole+to[1]-from[1]
	}
	return stored, sole
}
