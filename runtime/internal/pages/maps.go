// Package pages captures guest memory straight from a VMM's process.
//
// The VMM maps the memory file privately, so a page that the guest or a device
// has written is exactly a page that has become anonymous.
package pages

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

// span is a run of guest memory in the VMM's address space.
type span struct {
	address uint64
	offset  int64 // in the memory file
	length  int64
}

func (s span) slice(from, length int64) span {
	return span{s.address + uint64(from), s.offset + from, length}
}

// Memory describes how a VMM maps its guest's memory.
type Memory struct {
	File string // as the process's maps name it
	Size int64
	// Breaks are the offsets, in order, at which a new region may begin.
	Breaks []int64
}

// findMemory returns the regions. It goes by any part of each that is still a private
// mapping of the file, since a balloon may have mapped zeros over the rest.
func findMemory(pid int, m Memory) ([]span, error) {
	file, size := m.File, m.Size
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, err
	}
	var pieces []span
	for line := range strings.Lines(string(maps)) {
		var s span
		var end uint64
		if strings.HasSuffix(line, " "+file+"\n") || strings.HasSuffix(line, " "+file+" (deleted)\n") {
			if _, err := fmt.Sscanf(line, "%x-%x rw-p %x", &s.address, &end, &s.offset); err == nil {
				pieces = append(pieces, s)
			}
		}
	}
	var regions []span
	for _, start := range slices.Backward(append([]int64{0}, m.Breaks...)) {
		if start >= size {
			continue
		}
		i := slices.IndexFunc(pieces, func(s span) bool { return s.offset >= start && s.offset < size })
		if i < 0 {
			return nil, fmt.Errorf("process %d maps no memory file at offset %d", pid, start)
		}
		regions = slices.Insert(regions, 0, pieces[i].slice(start-pieces[i].offset, size-start))
		size = start
	}
	return regions, nil
}
