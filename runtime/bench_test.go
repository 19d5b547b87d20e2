package runtime_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime"
)

// BenchmarkCycle reports the median of each step of resuming and pausing a
// 1 GiB guest that writes 32 MiB, and of dumping it instead.
func BenchmarkCycle(b *testing.B) {
	h := newHost(b)
	m := h.start(b, h.blank(b, 1, 1024))
	m.run("true")
	template := m.pause()

	samples := map[string][]time.Duration{}
	measure := func(step string, f func()) {
		start := time.Now()
		f()
		samples[step] = append(samples[step], time.Since(start))
	}
	const dirty = `dd if=/dev/urandom of=/dev/shm/dirty bs=1M count=32 iflag=fullblock`
	for b.Loop() {
		m := newMachine(b, template)
		measure("restore", func() { m.launch(h, template) })
		measure("init", m.init)
		measure("command", func() { m.run("true") })
		m.run(dirty)
		measure("capture", func() { m.capture(runtime.Capture{Last: true}) })
		measure("stop", func() { require.NoError(b, m.Stop()) })

		m = h.start(b, template)
		m.run(dirty)
		measure("dump", func() {
			require.NoError(b, m.Freeze(m.ctx))
			require.NoError(b, m.Dump(m.ctx, b.TempDir()))
		})
		require.NoError(b, m.Stop())
	}
	b.ReportMetric(0, "ns/op")
	for step, times := range samples {
		slices.Sort(times)
		b.ReportMetric(times[len(times)/2].Seconds()*1000, step+"-ms")
	}
}
