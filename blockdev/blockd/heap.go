package blockd

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// garbageRoom is how far a large heap grows between collections, or else by minGCPercent.
const (
	garbageRoom  = 192 << 20
	minGCPercent = 10
)

// boundGarbage keeps Go's collector from doubling the cache's memory tier, until ctx ends.
// Chunks hold no pointers, so collecting more often costs little.
func boundGarbage(ctx context.Context) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for percent := 100; ctx.Err() == nil; time.Sleep(time.Second) {
		metrics.Read(live)
		if want := max(minGCPercent, int(100*garbageRoom/max(garbageRoom, live[0].Value.Uint64()))); want != percent {
			percent = want
			debug.SetGCPercent(percent)
		}
	}
}
