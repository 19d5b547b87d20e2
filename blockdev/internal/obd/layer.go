// Package obd reads overlaybd layers, and recognises the images that hold them.
//
// A layer nests as [tar] -> [ZFile] -> LSMT. Both wrappers are optional and are
// told by their first bytes.
package obd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"

	"aenv/blockdev/internal/lsmt"
	"aenv/blockdev/internal/zfile"
	"aenv/repo"
)

// headSize is enough to tell each format, and for the headers of a tar wrapper.
const headSize = 4096

var errFormat = errors.New("not an overlaybd layer")

// IsFormat reports whether err is about a layer's bytes, not about getting them.
func IsFormat(err error) bool {
	return errors.Is(err, errFormat) || errors.Is(err, zfile.ErrFormat) || errors.Is(err, lsmt.ErrFormat)
}

// Is reports whether a file that starts with head is a layer outside a tar.
func Is(head []byte) bool { return lsmt.Is(head) || zfile.Is(head) }

// Blob is a stream that can be read in any order.
type Blob struct {
	Read zfile.ReadFunc
	Size int64
}

// FileBlob returns the first size bytes of r.
func FileBlob(r io.ReaderAt, size int64) Blob {
	return Blob{Size: size, Read: func(ctx context.Context, p []byte, off int64) error {
		if n, err := r.ReadAt(p, off); n < len(p) {
			return fmt.Errorf("%d bytes at %d: %w", len(p), off, err)
		}
		return ctx.Err()
	}}
}

func (b Blob) head(ctx context.Context) ([]byte, error) {
	head := make([]byte, min(b.Size, headSize))
	return head, b.Read(ctx, head, 0)
}

// Layer is an open layer. It is safe for concurrent use.
type Layer struct {
	// Size is that of the device. A layer may leave it at zero.
	Size int64
	// Extents are sorted and disjoint, and their FileOffset is lsmt.Zeroed or a
	// position for Read.
	Extents []lsmt.Extent
	Read    zfile.ReadFunc
}

// Open reads a layer's index, and none of its data.
func Open(ctx context.Context, blob Blob) (*Layer, error) {
	stream, err := unwrap(ctx, blob)
	if err != nil {
		return nil, err
	}
	extents, size, err := lsmt.Decode(readerAt{ctx, stream.Read}, stream.Size)
	if err != nil {
		return nil, err
	}
	var mapped int64
	for _, e := range extents {
		if e.FileOffset != lsmt.Zeroed {
			mapped += e.Length
		}
	}
	switch {
	case size > repo.MaxVolume:
		return nil, fmt.Errorf("%w: a device of %d bytes exceeds the limit of 16 TiB", errFormat, size)
	case mapped > stream.Size: // an index that repeats its data is a bomb
		return nil, fmt.Errorf("%w: its index maps %d bytes of data, but it holds only %d", errFormat, mapped, stream.Size)
	}
	return &Layer{Size: size, Extents: slices.Clone(extents), Read: stream.Read}, nil // without the room for padding
}

// unwrap returns the LSMT stream inside a blob.
func unwrap(ctx context.Context, blob Blob) (Blob, error) {
	head, err := blob.head(ctx)
	if err == nil && !Is(head) && isTar(head) {
		if blob, err = untar(blob, head); err == nil {
			head, err = blob.head(ctx)
		}
	}
	switch {
	case err != nil:
		return Blob{}, err
	case lsmt.Is(head):
		return blob, nil
	case !zfile.Is(head):
		return Blob{}, fmt.Errorf("%w: it is neither LSMT nor ZFile, nor a tar that starts with one", errFormat)
	}
	z, err := zfile.Open(ctx, blob.Read, blob.Size)
	if err != nil {
		return Blob{}, err
	}
	return Blob{z.ReadAt, z.Size()}, nil
}

type readerAt struct {
	ctx  context.Context
	read zfile.ReadFunc
}

// ReadAt takes a large index in steps, to bound the stored bytes that are held.
func (r readerAt) ReadAt(p []byte, off int64) (n int, err error) {
	for part := range slices.Chunk(p, 4<<20) {
		if err := r.read(r.ctx, part, off+int64(n)); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// from returns the extents from the first that ends after off.
func (l *Layer) from(off int64) []lsmt.Extent {
	return l.Extents[sort.Search(len(l.Extents), func(i int) bool { return l.Extents[i].Offset+l.Extents[i].Length > off }):]
}
