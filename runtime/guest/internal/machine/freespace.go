package machine

import (
	"fmt"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/control"
)

// The FS_IOC_GETFSMAP interface.
const (
	getFSMap     = 0xc0c0583b
	specialOwner = 0x10
	ownerFree    = 1
)

type fsMap struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

type fsMapQuery struct {
	_, _, count, entries uint32
	_                    [6]uint64
	low, high            fsMap
	records              [128]fsMap
}

// FreeSpace returns the parts of sorted ranges of a disk that its file system has
// free. It commits the journal first, so they are free after a crash too.
func (m *Machine) FreeSpace(disk int, within []control.Range) (free []control.Range, err error) {
	dir, device, err := m.openDisk(disk)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	if err := dir.Sync(); err != nil {
		return nil, err
	}
	q := new(fsMapQuery)
	for _, r := range within {
		for from, end := uint64(r.Offset), uint64(r.Offset+r.Length); from < end && len(free) < control.MaxRanges; {
			q.count, q.low = uint32(len(q.records)), fsMap{device: device, physical: from}
			q.high = fsMap{device: device, flags: math.MaxUint32, physical: end - 1, owner: math.MaxUint64, offset: math.MaxUint64}
			if err := ioctl(int(dir.Fd()), getFSMap, unsafe.Pointer(q)); err != nil {
				return nil, os.NewSyscallError("getfsmap", err)
			}
			before := from
			for _, record := range q.records[:q.entries] {
				if record.flags&specialOwner != 0 && record.owner == ownerFree && len(free) < control.MaxRanges {
					free = append(free, control.Range{Offset: int64(record.physical), Length: int64(record.length)})
				}
				from = max(from, record.physical+record.length)
			}
			if q.entries < q.count || from == before {
				break
			}
		}
	}
	return free, nil
}

// openDisk opens a directory of the file system that was mounted from a disk.
func (m *Machine) openDisk(disk int) (dir *os.File, device uint32, err error) {
	var node, stat unix.Stat_t
	if err := unix.Stat(diskDevice(disk), &node); err != nil {
		return nil, 0, os.NewSyscallError("stat "+diskDevice(disk), err)
	}
	m.mu.Lock()
	paths := []string{"/"}
	for _, d := range m.drives {
		paths = append(paths, d.Path)
	}
	m.mu.Unlock()
	for _, path := range paths {
		if dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0); err == nil {
			if unix.Fstat(int(dir.Fd()), &stat) == nil && stat.Dev == node.Rdev {
				return dir, uint32(stat.Dev), nil
			}
			dir.Close()
		}
	}
	return nil, 0, fmt.Errorf("disk %d is not mounted where it was", disk)
}
