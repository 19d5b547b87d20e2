package machine

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// rounds returns the MiB taken in each round from a guest that reads so much of it again.
func rounds(cacheMiB, percentAgain int64, count int) (taken []int64) {
	var policy reclaimer
	var refaulted int64
	for cache := cacheMiB << 20; len(taken) < count; {
		n := policy.next(cache, refaulted)
		again := n * percentAgain / 100
		cache, refaulted, taken = cache-n+again, refaulted+again, append(taken, n>>20)
	}
	return taken
}

func TestOnlyCacheThatIsNotReadAgainKeepsBeingTaken(t *testing.T) {
	require.Equal(t, []int64{0, 128, 64, 32, 32, 0, 0}, rounds(288, 0, 7))
	require.Equal(t, []int64{0, 128, 0, 0, 128, 0, 0, 0, 0, 128}, rounds(288, 100, 10))
	require.Equal(t, []int64{0, 0, 0}, rounds(34, 0, 3))
}
