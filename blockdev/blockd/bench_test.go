package blockd

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// cpuTime returns what a process has used so far.
func cpuTime(t testing.TB, pid int) time.Duration {
	var ts unix.Timespec
	require.NoError(t, unix.ClockGettime(int32(^pid<<3|2), &ts))
	return time.Duration(ts.Nano())
}

// touch faults in about 18 MiB as a resumed guest does: short runs of pages, in
// clusters all over the memory in use.
func touch(t testing.TB, path string, size int) {
	memory := mapPrivately(t, path, size)
	rng := rand.New(rand.NewPCG(1, 1))
	var runs []int
	for range 96 {
		cluster := rng.IntN(size/pageSize - 128)
		for range 16 {
			runs = append(runs, cluster+rng.IntN(96))
		}
	}
	rng.Shuffle(len(runs), func(i, j int) { runs[i], runs[j] = runs[j], runs[i] })
	var sum byte
	for _, first := range runs {
		for page := range 4 {
			sum += memory[(first+page)*pageSize]
		}
	}
	runtime.KeepAlive(sum)
	require.NoError(t, unix.Munmap(memory))
}

// BenchmarkScatteredFaults maps a memory file that has no cached pages, made of a
// committed template and one staged generation, at several read-ahead sizes.
func BenchmarkScatteredFaults(b *testing.B) {
	const size = 128 << 20
	n := newNode(b)
	n.fresh.memory = make([]byte, size)
	v := n.boot()
	copy(v.want.memory, random(1, size))
	for off := int64(0); off < size; off += pageSize {
		v.dirty[off] = true
	}
	v.capture("template", 1, 0, Seal{Shared: true})
	n.commit("template")
	src, want := v.capture("paused", 2, 1000, Seal{})
	path := n.open(src, want).Memory
	n.requireFile(path, want.memory)

	flat := filepath.Join(b.TempDir(), "flat")
	require.NoError(b, os.WriteFile(flat, want.memory, 0o600))
	unix.Sync()
	measure := func(b *testing.B, path string, prepare func()) {
		before := n.status()
		var client time.Duration
		server := cpuTime(b, before.PID)
		for b.Loop() {
			b.StopTimer()
			prepare()
			client -= cpuTime(b, os.Getpid())
			b.StartTimer()
			touch(b, path, size)
			client += cpuTime(b, os.Getpid())
		}
		b.ReportMetric(float64(n.status().Reads-before.Reads)/float64(b.N), "reads/op")
		b.ReportMetric(client.Seconds()*1000/float64(b.N), "client-cpu-ms/op")
		b.ReportMetric((cpuTime(b, before.PID)-server).Seconds()*1000/float64(b.N), "server-cpu-ms/op")
	}
	b.Run("flat", func(b *testing.B) { measure(b, flat, func() {}) })

	f, err := os.Open(path)
	require.NoError(b, err)
	defer f.Close()
	var stat unix.Stat_t
	require.NoError(b, unix.Stat(path, &stat))
	setting := fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	for _, kib := range []int{16, 64, 128, 256, 512} {
		b.Run(fmt.Sprint(kib, "KiB"), func(b *testing.B) {
			require.NoError(b, os.WriteFile(setting, fmt.Append(nil, kib), 0))
			measure(b, path, func() { require.NoError(b, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)) })
		})
	}
}

// BenchmarkSeal does the block server's part of a pause with 32 MiB of memory in 8192
// extents, in turns after 1 MiB and after 1 GiB of disk writes. It gives medians.
func BenchmarkSeal(b *testing.B) {
	n := newNode(b, func(cfg *Config) { cfg.Disks = Auto })
	n.fresh.memory = make([]byte, 64<<20)
	image, data := n.addImage(4<<30), random(1, 1<<20)
	samples := map[string][]float64{}
	for b.Loop() {
		for _, mib := range []int64{1, 1024} {
			v := n.open(image, n.fresh)
			disk := v.disk()
			for i := range mib {
				_, err := disk.WriteAt(data, i<<20)
				require.NoError(b, err)
			}
			for page := range int64(8192) {
				v.dirty[2*page*pageSize] = true
			}
			v.want.state = data[:150<<10]
			start := time.Now()
			to, err := n.Begin(n.ctx, v.name, "c")
			require.NoError(b, err)
			extents, err := v.dump(to, true)
			require.NoError(b, err)
			dumped := time.Now()
			require.NoError(b, n.Seal(n.ctx, v.name, "c", Seal{Memory: extents}))
			sealed := time.Since(dumped)
			require.NoError(b, disk.Close())
			v.close()
			for step, took := range map[string]time.Duration{"seal": sealed, "pause": time.Since(start)} {
				unit := fmt.Sprintf("%s-ms/%dMiB", step, mib)
				samples[unit] = append(samples[unit], took.Seconds()*1000)
			}
			require.NoError(b, n.Drop(n.ctx, "c"))
		}
	}
	for unit, times := range samples {
		slices.Sort(times)
		b.ReportMetric(times[len(times)/2], unit)
	}
}
