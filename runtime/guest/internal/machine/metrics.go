package machine

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/control"
)

// tick is the unit of /proc/stat.
const tick = 10 * time.Millisecond

// Metrics reads the kernel's counters.
func (*Machine) Metrics() (control.Metrics, error) {
	stat, statErr := os.ReadFile("/proc/stat")
	meminfo, memErr := os.ReadFile("/proc/meminfo")
	var root unix.Statfs_t
	if err := errors.Join(statErr, memErr, os.NewSyscallError("statfs", unix.Statfs("/", &root))); err != nil {
		return control.Metrics{}, err
	}
	m := parseMetrics(string(stat), string(meminfo))
	m.DiskTotal = int64(root.Blocks) * root.Bsize
	m.DiskUsed = int64(root.Blocks-root.Bfree) * root.Bsize
	return m, nil
}

func parseMetrics(stat, meminfo string) (m control.Metrics) {
	const idle, iowait, steal = 3, 4, 7 // later columns repeat earlier ones
	all, each, _ := strings.Cut(stat, "\n")
	for i, field := range strings.Fields(strings.TrimPrefix(all, "cpu")) {
		ticks, _ := strconv.ParseInt(field, 10, 64)
		if i <= steal {
			m.CPUTotal += time.Duration(ticks) * tick
		}
		if i < steal && i != idle && i != iowait {
			m.CPUBusy += time.Duration(ticks) * tick
		}
	}
	m.CPUs = int64(strings.Count(each, "cpu"))
	size := func(name string) int64 {
		_, rest, _ := strings.Cut("\n"+meminfo, "\n"+name+":")
		digits, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
		kib, _ := strconv.ParseInt(digits, 10, 64)
		return kib << 10
	}
	m.MemTotal, m.MemCache = size("MemTotal"), size("Cached")
	m.MemUsed = max(m.MemTotal-size("MemAvailable"), 0)
	return m
}
