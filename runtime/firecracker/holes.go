package firecracker

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"aenv/runtime"
)

// dataExtents lists what was written to a sparse file. Content does not tell:
// a page of zeros is a change, and a hole is none.
func dataExtents(file *os.File) ([]runtime.Extent, error) {
	var extents []runtime.Extent
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		}
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, err
		}
		extents = append(extents, runtime.Extent{Offset: start, Length: end - start, FileOffset: start})
	}
}

// holeProbe remembers which file systems report holes exactly.
type holeProbe struct {
	byDevice sync.Map
}

func (p *holeProbe) exact(dir string) (bool, error) {
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return false, &os.PathError{Op: "stat", Path: dir, Err: err}
	}
	if known, ok := p.byDevice.Load(stat.Dev); ok {
		return known.(bool), nil
	}
	exact, err := probeHoles(dir)
	if err != nil {
		return false, fmt.Errorf("probe for sparse files: %w", err)
	}
	p.byDevice.Store(stat.Dev, exact)
	return exact, nil
}

// probeHoles writes single pages as Firecracker does, and checks that just
// those count as data, the ones of zeros included.
func probeHoles(dir string) (bool, error) {
	file, err := os.CreateTemp(dir, ".probe-")
	if err != nil {
		return false, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	size := int64(os.Getpagesize())
	if err := file.Truncate(2048 * size); err != nil {
		return false, err
	}
	var written []runtime.Extent
	for i, page := range []int64{1, 3, 5, 1023, 2046} {
		if _, err := file.WriteAt(bytes.Repeat([]byte{byte(i % 2)}, int(size)), page*size); err != nil {
			return false, err
		}
		written = append(written, runtime.Extent{Offset: page * size, Length: size, FileOffset: page * size})
	}
	if err := file.Sync(); err != nil {
		return false, err
	}
	reported, err := dataExtents(file)
	if errors.Is(err, unix.EINVAL) {
		return false, nil
	}
	return slices.Equal(reported, written), err
}
