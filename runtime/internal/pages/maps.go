// Package pages captures guest memory straight from a VMM's process.
//
// The VMM maps the memory file privately, so a page that the guest or a device
// has written is exactly a page that has become anonymous.
package pages

import (
	"fmt"
	"os"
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

// findMemory returns, by offset, the private and writable mappings that
// together cover one file of the given size.
func findMemory(pid int, size int64) ([]span, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, err
	}
	files := map[string]map[int64]span{}
	for line := range strings.Lines(string(maps)) {
		if !strings.Contains(line, " rw-p ") {
			continue
		}
		var s span
		var end, inode uint64
		var device string
		if _, err := fmt.Sscanf(line, "%x-%x rw-p %x %s %d", &s.address, &end, &s.offset, &device, &inode); err != nil || inode == 0 {
			continue
		}
		s.length = int64(end - s.address)
		file := fmt.Sprint(device, " ", inode)
		if files[file] == nil {
			files[file] = map[int64]span{}
		}
		files[file][s.offset] = s
	}
	for _, byOffset := range files {
		var spans []span
		var covered int64
		for s, ok := byOffset[0]; ok; s, ok = byOffset[covered] {
			spans = append(spans, s)
			covered += s.length
		}
		if covered == size {
			return spans, nil
		}
	}
	return nil, fmt.Errorf("process %d maps no memory file of %d bytes", pid, size)
}
