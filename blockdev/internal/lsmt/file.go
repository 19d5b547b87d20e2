package lsmt

import (
	"fmt"
	"os"
	"sort"
)

// File is a sealed layer. Its methods may run concurrently.
type File struct {
	file    *os.File
	extents []Extent
}

// Open reads the index of a sealed layer.
func Open(path string) (*File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		f.Close()
		return nil, err
	}
	extents, _, err := decode(f, info.Size())
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &File{f, extents}, nil
}

// find returns the extents from the first that ends after off.
func (f *File) find(off int64) []Extent {
	return f.extents[sort.Search(len(f.extents), func(i int) bool { return f.extents[i].end() > off }):]
}

// Next returns the first mapped range within [off, end), or end twice.
func (f *File) Next(off, end int64) (from, to int64) {
	rest := f.find(off)
	if len(rest) == 0 || rest[0].Offset >= end {
		return end, end
	}
	return max(off, rest[0].Offset), min(end, rest[0].end())
}

// Read fills p from the volume offset off. The range must lie within one that
// Next returned. After Close it gives an os.ErrClosed.
func (f *File) Read(p []byte, off int64) error {
	rest := f.find(off)
	if len(rest) == 0 || rest[0].Offset > off || rest[0].end() < off+int64(len(p)) {
		return fmt.Errorf("%s: no extent holds %d bytes at %d", f.file.Name(), len(p), off)
	}
	if rest[0].FileOffset == zeroed {
		clear(p)
		return nil
	}
	return readFull(f.file, p, rest[0].FileOffset+off-rest[0].Offset)
}

func readFull(f *os.File, p []byte, off int64) error {
	if _, err := f.ReadAt(p, off); err != nil {
		return fmt.Errorf("%d bytes at %d of %s: %w", len(p), off, f.Name(), err)
	}
	return nil
}

// Close releases the file.
func (f *File) Close() error { return f.file.Close() }
