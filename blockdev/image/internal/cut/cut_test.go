package cut

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRangesMatchesTheRecursiveDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		ranks, limit := make([]uint64, rng.IntN(200)), rng.IntN(20)
		spread := 1 + rng.Uint64N(100)
		for i := range ranks {
			ranks[i] = rng.Uint64N(spread)
		}
		var want, got [][2]int
		var split func(lo, hi int)
		split = func(lo, hi int) {
			if hi-lo <= max(1, limit) {
				want = append(want, [2]int{lo, hi})
				return
			}
			at := lo + 1
			for i := at; i < hi; i++ {
				if ranks[i] < ranks[at] {
					at = i
				}
			}
			split(lo, at)
			split(at, hi)
		}
		if len(ranks) > 0 {
			split(0, len(ranks))
		}
		for lo, hi := range Ranges(len(ranks), func(i int) uint64 { return ranks[i] }, func(lo, hi int) bool { return hi-lo <= limit }) {
			got = append(got, [2]int{lo, hi})
		}
		require.Equal(t, want, got)
	}
}
