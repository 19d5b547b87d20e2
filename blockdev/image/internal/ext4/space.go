package ext4

import (
	"cmp"
	"iter"
	"math/bits"
	"slices"
	"sort"

	"aenv/blockdev/image/internal/cut"
)

const (
	minSlotBits = 4
	maxSlotBits = 11
	maxSlot     = 1 << maxSlotBits
	slotTries   = 16
)

// run maps n consecutive units of a claim or a file, from at, to addresses from start.
type run struct{ at, start, n uint32 }

// claim asks for n blocks or inodes, in a place chosen by key.
type claim struct {
	key  uint64
	n    uint32
	runs []run // the answer, ascending in at
}

// slice yields the runs that hold n units of the claim from at.
func (c *claim) slice(at, n uint32) iter.Seq[run] {
	return func(yield func(run) bool) {
		i := sort.Search(len(c.runs), func(i int) bool { return c.runs[i].at+c.runs[i].n > at })
		for pos, end := at, at+n; pos < end; i++ {
			r := c.runs[i]
			part := run{pos, r.start + pos - r.at, min(end, r.at+r.n) - pos}
			if !yield(part) {
				return
			}
			pos += part.n
		}
	}
}

func (c *claim) address(at uint32) uint32 {
	for r := range c.slice(at, 1) {
		return r.start
	}
	return 0
}

// part is up to maxSlot units of a claim that want one slot.
type part struct {
	claim *claim
	key   uint64
	at, n uint32
}

// slotBits gives the size of the slot for n units, as a power of two. The slack
// lets most changes happen in place.
func slotBits(n uint32) int { return max(minSlotBits, bits.Len32(n-1)) }

// slotsFor returns the total size of the slots for a claim of n units.
func slotsFor(n uint32) int64 {
	total := int64(n &^ (maxSlot - 1))
	if rest := n % maxSlot; rest > 0 {
		total += 1 << slotBits(rest)
	}
	return total
}

// space allocates blocks or inodes.
type space struct {
	size, arena uint32
	used        bitmap
	reserved    bitmap // what is used, and the slack of slots
	firstFree   uint32 // everything below is used
}

func newSpace(size uint32, arena int64) *space {
	return &space{size: size, arena: uint32(min(arena, int64(size))), used: newBitmap(size), reserved: newBitmap(size)}
}

func (s *space) take(start, n uint32) {
	s.used.set(start, n)
	s.reserved.set(start, n)
}

// place answers claims, and reports whether all fit. Large parts choose first.
// One that finds no slot is halved; what is left at the end is packed densely.
func (s *space) place(claims ...*claim) bool {
	var bySize [maxSlotBits + 1][]part
	push := func(p part) { bySize[slotBits(p.n)] = append(bySize[slotBits(p.n)], p) }
	for _, c := range claims {
		for at := uint32(0); at < c.n; at += maxSlot {
			push(part{c, cut.Mix(c.key, uint64(at)), at, min(maxSlot, c.n-at)})
		}
	}
	var homeless []part
	for size := maxSlotBits; size >= minSlotBits; size-- {
		slices.SortStableFunc(bySize[size], func(a, b part) int { return cmp.Compare(a.key, b.key) })
		for _, p := range bySize[size] {
			switch half := uint32(1) << (size - 1); {
			case s.probe(p, 1<<size):
			case size == minSlotBits:
				homeless = append(homeless, p)
			default:
				push(part{p.claim, cut.Hash(p.key, "<"), p.at, half})
				push(part{p.claim, cut.Hash(p.key, ">"), p.at + half, p.n - half})
			}
		}
	}
	slices.SortStableFunc(homeless, func(a, b part) int {
		return cmp.Or(cmp.Compare(a.claim.key, b.claim.key), cmp.Compare(a.at, b.at))
	})
	for _, p := range homeless {
		if !s.pack(p) {
			return false
		}
	}
	for _, c := range claims {
		slices.SortFunc(c.runs, func(a, b run) int { return cmp.Compare(a.at, b.at) })
	}
	return true
}

// probe tries the aligned slots that a part's key selects.
func (s *space) probe(p part, slot uint32) bool {
	if s.arena < slot {
		return false
	}
	for try := range uint64(slotTries) {
		start := jumpHash(cut.Mix(p.key, try), s.arena/slot) * slot
		if s.reserved.isClear(start, slot) {
			s.reserved.set(start, slot)
			s.used.set(start, p.n)
			p.claim.runs = append(p.claim.runs, run{p.at, start, p.n})
			return true
		}
	}
	return false
}

// pack gives a part the lowest free addresses.
func (s *space) pack(p part) bool {
	for done := uint32(0); done < p.n; {
		for s.firstFree < s.size && !s.used.isClear(s.firstFree, 1) {
			s.firstFree++
		}
		r := run{at: p.at + done, start: s.firstFree}
		for done+r.n < p.n && r.start+r.n < s.size && s.used.isClear(r.start+r.n, 1) {
			r.n++
		}
		if r.n == 0 {
			return false
		}
		s.take(r.start, r.n)
		p.claim.runs = append(p.claim.runs, r)
		done += r.n
	}
	return true
}

// jumpHash is the consistent hash of Lamping and Veach: it picks one of n
// slots, and one more slot changes the pick for only one key in n+1.
func jumpHash(key uint64, n uint32) uint32 {
	var slot uint64
	for next := uint64(0); next < uint64(n); {
		slot = next
		key = key*2862933555777941757 + 1
		next = (slot + 1) << 31 / (key>>33 + 1)
	}
	return uint32(slot)
}
