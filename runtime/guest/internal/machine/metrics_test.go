package machine

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest/internal/control"
)

func TestParseMetrics(t *testing.T) {
	got := parseMetrics(
		"cpu  100 200 300 4000 5000 600 700 8000 90 10\ncpu0 1\ncpu1 1\nintr 5\nctxt 9\n",
		"MemTotal:   1000 kB\nMemFree:  1 kB\nMemAvailable:  600 kB\nSwapCached:  7 kB\nCached:   300 kB\n")
	require.Equal(t, control.Metrics{CPUBusy: 19 * time.Second, CPUTotal: 189 * time.Second, CPUs: 2, MemUsed: 400 << 10, MemTotal: 1000 << 10, MemCache: 300 << 10}, got)
}
