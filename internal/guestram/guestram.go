// Package guestram weighs the host's memory that running guests hold, for benchmarks and tests.
package guestram

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Use is what one guest's RAM takes of the host, in MiB. It leaves the VMM's own memory out.
type Use struct {
	Private  float64 // pages that the guest has a copy of its own of
	Unshared float64 // clean pages that no other VMM maps
	Held     float64 // both, and its share of the pages that others map too
}

// Of weighs a running sandbox of the node in home. Its RAM must be one region: up to 3 GiB.
func Of(home, sandboxID string, memoryMiB int64) (Use, error) {
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is sound
	for _, dir := range processes {
		// A VMM's output goes into its run's directory.
		if output, _ := os.Readlink(dir + "/fd/2"); strings.HasPrefix(output, filepath.Join(home, "run", "vms", sandboxID)) {
			smaps, err := os.ReadFile(dir + "/smaps")
			if err != nil {
				return Use{}, err
			}
			return weigh(string(smaps), uint64(memoryMiB)<<20)
		}
	}
	return Use{}, fmt.Errorf("sandbox %s has no VMM", sandboxID)
}

// weigh goes by addresses, since a balloon may have mapped zeros over parts of the memory file.
func weigh(smaps string, size uint64) (Use, error) {
	var base, start, end, offset uint64
	for line := range strings.Lines(smaps) {
		if _, err := fmt.Sscanf(line, "%x-%x rw-p %x", &start, &end, &offset); err == nil && strings.HasSuffix(line, " /memory\n") {
			base = start - offset
		}
	}
	if base == 0 {
		return Use{}, errors.New("the VMM maps no memory file")
	}
	sums, inside := map[string]float64{}, false
	for line := range strings.Lines(smaps) {
		var field string
		var kib float64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil {
			inside = start < base+size && end > base
		} else if _, err := fmt.Sscanf(line, "%s %f kB", &field, &kib); err == nil && inside {
			sums[field] += kib / 1024
		}
	}
	private := sums["Anonymous:"]
	return Use{Private: private, Unshared: sums["Private_Clean:"] + sums["Private_Dirty:"] - private, Held: sums["Pss:"]}, nil
}
