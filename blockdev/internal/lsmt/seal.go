package lsmt

import (
	"fmt"
	"os"
)

// Adopt turns the file at path into a sealed layer of a volume of the given
// size, in place: only its first 4 KiB move. The extents must be sorted,
// disjoint and aligned to sectors. After an error the file is of no use.
func Adopt(path string, extents []Extent, size int64) (*File, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	sealed, err := adopt(f, extents, size)
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return sealed, nil
}

// AdoptWhole is Adopt for a file that is the whole volume, of any length but
// zero. It also returns that length.
func AdoptWhole(path string) (*File, int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, 0, err
	}
	padded := roundUp(info.Size(), Sector)
	if err := os.Truncate(path, padded); err != nil {
		return nil, 0, err
	}
	f, err := Adopt(path, []Extent{{Length: padded}}, info.Size())
	return f, info.Size(), err
}

func adopt(f *os.File, extents []Extent, size int64) (*File, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if err := checkExtents(extents, size, info.Size()); err != nil {
		return nil, err
	}
	head, moved := make([]byte, min(info.Size(), blockSize)), roundUp(info.Size(), blockSize)
	if err := readFull(f, head, 0); err != nil {
		return nil, err
	}
	if _, err := f.WriteAt(head, moved); err != nil {
		return nil, err
	}
	index := make([]Extent, 0, len(extents)+1)
	for _, e := range extents {
		if n := min(e.Length, blockSize-e.FileOffset); n > 0 {
			index = append(index, Extent{e.Offset, n, moved + e.FileOffset})
			e = Extent{e.Offset + n, e.Length - n, e.FileOffset + n}
		}
		if e.Length > 0 {
			index = append(index, e)
		}
	}
	if err := seal(f, index, size); err != nil {
		return nil, err
	}
	return &File{f, index}, nil
}

func checkExtents(extents []Extent, size, fileSize int64) error {
	if size < 0 || size > maxSize {
		return fmt.Errorf("%w: a volume of %d bytes exceeds the limit of %d", ErrFormat, size, maxSize)
	}
	var end int64
	for _, e := range extents {
		var fault string
		switch {
		case e.Length <= 0 || (e.Offset|e.Length|e.FileOffset)%Sector != 0:
			fault = "is empty or not aligned to sectors"
		case e.Offset < end:
			fault = "is out of order"
		case e.Length > roundUp(size, Sector)-e.Offset:
			fault = fmt.Sprintf("ends after the volume's %d bytes", size)
		case e.FileOffset < 0 || e.Length > fileSize-e.FileOffset:
			fault = fmt.Sprintf("lies outside the file's %d bytes", fileSize)
		default:
			end = e.end()
			continue
		}
		return fmt.Errorf("%w: the extent of %d bytes at %d %s", ErrFormat, e.Length, e.Offset, fault)
	}
	return nil
}

// seal writes the header over f's first block, and appends index and trailer.
func seal(f *os.File, extents []Extent, size int64) error {
	if _, err := f.WriteAt(encodeHeader(size), 0); err != nil {
		return err
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	indexOffset := roundUp(info.Size(), blockSize)
	tail, err := encodeTail(extents, indexOffset, size)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(tail, indexOffset)
	return err
}
