package qemu

import (
	"math"
	"sync"
	"time"
)

func rdtsc() int64

// hostTSCKHz measures the rate of the host's cycle counter, which the emulator
// hands to its guests as theirs.
var hostTSCKHz = sync.OnceValues(func() (int, error) {
	startCycles, start := readClocks()
	time.Sleep(20 * time.Millisecond)
	endCycles, end := readClocks()
	return int(float64(endCycles-startCycles) / end.Sub(start).Seconds() / 1000), nil
})

// readClocks returns the closest of several pairs of readings, since the
// thread may be preempted within any one.
func readClocks() (cycles int64, now time.Time) {
	closest := int64(math.MaxInt64)
	for range 64 {
		before, t, after := rdtsc(), time.Now(), rdtsc()
		if gap := after - before; gap >= 0 && gap < closest {
			closest, cycles, now = gap, before+gap/2, t
		}
	}
	return cycles, now
}
