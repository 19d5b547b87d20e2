package machine

import (
	"context"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/prometheus/procfs"

	"aenv/server/api"
)

// maxKills is how many of a run's are reported, since a guest can forge any number.
const maxKills = 100

// observed is what the host has seen of a run.
type observed struct {
	mu       sync.Mutex
	usage    api.Usage
	memory   api.Footprint
	kills    map[string]bool
	exceeded bool
}

// Usage returns the run's CPU time and peak memory. Once the VMM is gone, the last answer holds.
func (m *Machine) Usage() api.Usage {
	usage, _ := m.measure()
	return usage
}

// Footprint leaves out the disks if the block server does not answer.
func (m *Machine) Footprint(ctx context.Context) api.Footprint {
	_, now := m.measure()
	disks, _ := m.host.Blocks.DiskUse(ctx, m.run)
	now.DiskBytes = disks.Bytes
	return now
}

func (m *Machine) measure() (api.Usage, api.Footprint) {
	o := &m.observed
	o.mu.Lock()
	defer o.mu.Unlock()
	if vmm, err := procfs.NewProc(m.vm.PID()); err == nil && m.alive.Err() == nil {
		stat, _ := vmm.Stat()
		if status, err := vmm.NewStatus(); err == nil && status.VmHWM > 0 { // else it is exiting
			o.usage = api.Usage{CPUSeconds: max(o.usage.CPUSeconds, stat.CPUTime()), PeakMemoryBytes: max(o.usage.PeakMemoryBytes, int64(status.VmHWM))}
			o.memory = api.Footprint{MemoryBytes: int64(status.RssAnon + status.RssShmem), SharedMemoryBytes: int64(status.RssFile)}
		}
	}
	return o.usage, o.memory
}

// Incident is a limit that a guest has run into, and outlived.
type Incident struct {
	Message string
	Details []any // names and values in turn
}

var killed = regexp.MustCompile(`Killed process (\d{1,10}) \((.{0,16})\) total-vm:\d+kB, anon-rss:(\d{1,12})kB`)

// Incidents returns those that no earlier call has.
func (m *Machine) Incidents() (fresh []Incident) {
	ctx, cancel := context.WithTimeout(m.alive, harmTimeout)
	defer cancel()
	disks, _ := m.host.Blocks.DiskUse(ctx, m.run) // a dead server ends the machine, with that cause
	kills := killed.FindAllStringSubmatch(m.host.console(m.run), maxKills)
	o := &m.observed
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, kill := range kills {
		if o.kills == nil {
			o.kills = map[string]bool{}
		}
		if !o.kills[kill[1]] && len(o.kills) < maxKills {
			o.kills[strings.Clone(kill[1])] = true
			kib, _ := strconv.ParseInt(kill[3], 10, 64) // the pattern bounds it
			fresh = append(fresh, Incident{"the guest ran out of memory, and killed a command", []any{"command", printable(kill[2]), "pid", strings.Clone(kill[1]), "memoryBytes", kib << 10}})
		}
	}
	if disks.Exceeded && !o.exceeded {
		o.exceeded, fresh = true, append(fresh, Incident{"it exceeded its disk quota, and writes failed", []any{"quotaBytes", disks.Quota}})
	}
	return fresh
}

// StagedBytes is the room that a capture takes, or zero if the block server does not say.
func (h *Host) StagedBytes(ctx context.Context, capture string) int64 {
	bytes, _ := h.Blocks.StagedBytes(ctx, capture)
	return bytes
}

// TakeStored is the block server's, or zero if that does not say.
func (h *Host) TakeStored(ctx context.Context, capture string) int64 {
	bytes, _ := h.Blocks.TakeStored(ctx, capture)
	return bytes
}
