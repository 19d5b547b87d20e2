package pages

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

var pageSize = int64(os.Getpagesize())

// anonymous returns the parts of the mappings that no longer come from the file.
func anonymous(pid int, mappings []span) ([]span, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	var all []span
	for _, m := range mappings {
		found, err := scanRanges(pagemap, m)
		if errors.Is(err, unix.ENOTTY) {
			found, err = scanEntries(pagemap, m)
		}
		if err != nil {
			return nil, fmt.Errorf("scan %s: %w", pagemap.Name(), err)
		}
		all = append(all, found...)
	}
	return all, nil
}

// The PAGEMAP_SCAN interface of Linux 6.7.
const (
	pagemapScan = 0xc0606610
	isFile      = 1 << 2
	isPresent   = 1 << 3
	isSwapped   = 1 << 4
)

type scanArg struct {
	size, flags, start, end, walkEnd, vec, vecLen, maxPages uint64
	inverted, allOf, anyOf, returned                        uint64
}

type scanRegion struct{ start, end, categories uint64 }

func scanRanges(pagemap *os.File, m span) ([]span, error) {
	regions := make([]scanRegion, 4096)
	var pin runtime.Pinner
	pin.Pin(&regions[0])
	defer pin.Unpin()
	arg := scanArg{
		size:     uint64(unsafe.Sizeof(scanArg{})),
		start:    m.address,
		end:      m.address + uint64(m.length),
		vec:      uint64(uintptr(unsafe.Pointer(&regions[0]))),
		vecLen:   uint64(len(regions)),
		inverted: isFile,
		allOf:    isFile,
		anyOf:    isPresent | isSwapped,
		returned: isPresent,
	}
	var found []span
	for arg.start < arg.end {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&arg)))
		if errno != 0 {
			return nil, errno
		}
		for _, r := range regions[:n] {
			found = append(found, m.slice(int64(r.start-m.address), int64(r.end-r.start)))
		}
		// Some kernels report an end of the walk that lies before its last result.
		arg.start = arg.walkEnd
		if n > 0 {
			arg.start = max(arg.start, regions[n-1].end)
		}
	}
	return found, nil
}

// The bits of a pagemap entry.
const (
	entryFile    = 1 << 61
	entrySwapped = 1 << 62
	entryPresent = 1 << 63
)

// scanEntries reads one entry for each page, which any kernel allows.
func scanEntries(pagemap *os.File, m span) ([]span, error) {
	const entrySize, step = 8, 32 << 10
	buf := make([]byte, step*entrySize)
	var found []span
	for first, total := int64(0), m.length/pageSize; first < total; first += step {
		count := min(step, total-first)
		if _, err := pagemap.ReadAt(buf[:count*entrySize], (int64(m.address)/pageSize+first)*entrySize); err != nil {
			return nil, err
		}
		for i := range count {
			entry := binary.NativeEndian.Uint64(buf[i*entrySize:])
			if entry&(entryPresent|entrySwapped) == 0 || entry&entryFile != 0 {
				continue
			}
			page := m.slice((first+i)*pageSize, pageSize)
			if last := len(found) - 1; last >= 0 && found[last].offset+found[last].length == page.offset {
				found[last].length += pageSize
			} else {
				found = append(found, page)
			}
		}
	}
	return found, nil
}
