package lsmt

import "io"

// Zeroed is the FileOffset of an extent that reads as zeros.
const Zeroed = zeroed

// Is reports whether a stream that starts with head is an LSMT layer.
func Is(head []byte) bool { return len(head) >= len(magic) && string(head[:len(magic)]) == magic }

// Decode returns the extents and the virtual size of a sealed layer that need not
// be a file. The extents are sorted and disjoint, and lie inside both the volume
// and the layer's data.
func Decode(r io.ReaderAt, length int64) (extents []Extent, size int64, err error) {
	return decode(r, length)
}

// Entries is how many index entries an extent of that length takes.
func Entries(length int64) int64 { return roundUp(length, maxRun) / maxRun }

// Encode writes a sealed layer in one pass. The extents are sorted, disjoint and
// aligned to sectors, and of their FileOffset only Zeroed matters. data must write
// the bytes of all the others, back to back.
func Encode(w io.Writer, extents []Extent, size int64, data func(io.Writer) error) error {
	placed, end := make([]Extent, len(extents)), int64(blockSize)
	for i, e := range extents {
		if e.FileOffset != zeroed {
			e.FileOffset, end = end, end+e.Length
		}
		placed[i] = e
	}
	tail, err := encodeTail(placed, roundUp(end, blockSize), size)
	if err != nil {
		return err
	}
	if _, err := w.Write(encodeHeader(size)); err != nil {
		return err
	}
	if err := data(w); err != nil {
		return err
	}
	_, err = w.Write(append(make([]byte, roundUp(end, blockSize)-end), tail...))
	return err
}
