// Package cut divides a sequence at boundaries that depend on its content, so
// that an edit moves only the boundaries next to it.
package cut

import "iter"

// Ranges divides items 0 to n-1 into half-open ranges. It cuts before the item
// of lowest rank, then does the same on both sides, until each range fits or is
// a single item. Whatever lies inside a range that fits must fit too. The time
// is linear in n whatever the ranks.
func Ranges(n int, rank func(i int) uint64, fits func(lo, hi int) bool) iter.Seq2[int, int] {
	return func(yield func(lo, hi int) bool) {
		lo := 0
		for i, cut := range boundaries(n, rank, fits) {
			if cut {
				if !yield(lo, i) {
					return
				}
				lo = i
			}
		}
		if lo < n {
			yield(lo, n)
		}
	}
}

// boundaries marks each item whose range, between the nearest items of lower
// rank on either side, does not fit.
func boundaries(n int, rank func(int) uint64, fits func(lo, hi int) bool) []bool {
	cuts := make([]bool, n)
	open := []int{0} // ascending in rank; item 0 is never cut before
	for i := 1; i <= n; i++ {
		for len(open) > 1 && (i == n || rank(i) < rank(open[len(open)-1])) {
			last := open[len(open)-1]
			open = open[:len(open)-1]
			cuts[last] = !fits(open[len(open)-1], i)
		}
		open = append(open, i)
	}
	return cuts
}

// Hash extends the hash h by a string. Stored layouts depend on its values.
func Hash(h uint64, s string) uint64 {
	for i := range len(s) {
		h = (h ^ uint64(s[i])) * 0x100000001b3
	}
	return Mix(h, uint64(len(s)))
}

// Mix extends the hash h by a number. Stored layouts depend on its values.
func Mix(h, n uint64) uint64 {
	h += (n + 1) * 0x9e3779b97f4a7c15
	h = (h ^ h>>30) * 0xbf58476d1ce4e5b9
	h = (h ^ h>>27) * 0x94d049bb133111eb
	return h ^ h>>31
}
