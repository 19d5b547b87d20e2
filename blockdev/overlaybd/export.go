// Package overlaybd writes volumes as overlaybd layers, publishes them as
// overlaybd-native images, and reads such images from their registry on demand.
// Package image imports them.
package overlaybd

import (
	"context"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"aenv/blockdev/internal/lsmt"
	"aenv/blockdev/internal/zfile"
	"aenv/repo"
)

// Data is read a batch ahead of the compressor, in parallel pieces.
const (
	batchBytes    = 8 << 20
	pieceBytes    = 1 << 20
	parallelReads = 8
)

// Compression says how a layer is stored. The zero value means LZ4.
type Compression string

// LZ4 and Zstd give a ZFile with a CRC on every block. None gives plain LSMT,
// which has no checksum at all.
const (
	LZ4  Compression = "lz4"
	Zstd Compression = "zstd"
	None Compression = "none"
)

// Check refuses an unknown compression.
func (c Compression) Check() error {
	if c != "" && c != LZ4 && c != Zstd && c != None {
		return fmt.Errorf("compression %q is not lz4, zstd or none", string(c))
	}
	return nil
}

// Export writes a whole volume as one sealed layer, in order. The same volume
// always gives the same bytes. The device's size is rounded up to 512 bytes. If
// progress is not nil it is told the bytes of data done so far, and in all.
func Export(ctx context.Context, w io.Writer, volume *repo.Stack, compression Compression, progress func(done, total int64)) error {
	return layerSource{view: volume}.write(ctx, w, compression, progress)
}

// layerSource is what becomes one layer.
type layerSource struct {
	// view is the layer with all that lies below it.
	view *repo.Stack
	// own is the layer alone, or nil if it stands for all of view.
	own *repo.Stack
}

func (s layerSource) write(ctx context.Context, w io.Writer, compression Compression, progress func(done, total int64)) error {
	if err := compression.Check(); err != nil {
		return err
	}
	extents, err := s.plan(ctx, maxEntries)
	if err != nil {
		return err
	}
	if compression == None {
		return s.encode(ctx, w, extents, progress)
	}
	algorithm := zfile.LZ4
	if compression == Zstd {
		algorithm = zfile.Zstd
	}
	z := zfile.NewWriter(w, algorithm)
	if err := s.encode(ctx, z, extents, progress); err != nil {
		return err
	}
	return z.Close()
}

func (s layerSource) encode(ctx context.Context, w io.Writer, extents []lsmt.Extent, progress func(done, total int64)) error {
	return lsmt.Encode(w, extents, s.size(), func(w io.Writer) error { return s.copyData(ctx, w, extents, progress) })
}

func (s layerSource) size() int64 { return roundUp(s.view.Size(), lsmt.Sector) }

// copyData writes the bytes of the extents that have any, back to back.
func (s layerSource) copyData(ctx context.Context, w io.Writer, extents []lsmt.Extent, progress func(done, total int64)) error {
	var done, total int64
	for _, e := range extents {
		if e.FileOffset != lsmt.Zeroed {
			total += e.Length
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	full := make(chan []byte)
	group.Go(func() error {
		defer close(full)
		return s.readBatches(ctx, extents, min(total, batchBytes), full)
	})
	group.Go(func() error {
		for data := range full {
			if _, err := w.Write(data); err != nil {
				return err
			}
			if done += int64(len(data)); progress != nil {
				progress(done, total)
			}
		}
		return nil
	})
	return group.Wait()
}

// readBatches reuses a batch once the one after it has been taken.
func (s layerSource) readBatches(ctx context.Context, extents []lsmt.Extent, size int64, full chan<- []byte) error {
	batch, spare := make([]byte, 0, size), make([]byte, 0, size)
	reads, readCtx := newReads(ctx)
	send := func() error {
		if err := reads.Wait(); err != nil {
			return err
		}
		select {
		case full <- batch:
		case <-ctx.Done():
		}
		batch, spare = spare[:0], batch
		reads, readCtx = newReads(ctx)
		return ctx.Err()
	}
	for _, e := range extents {
		for off, end := e.Offset, e.Offset+e.Length; off < end && e.FileOffset != lsmt.Zeroed; {
			n := min(end-off, pieceBytes-off%pieceBytes, size-int64(len(batch)))
			piece, at, ctx := batch[len(batch):][:n], off, readCtx
			reads.Go(func() error { return s.read(ctx, piece, at) })
			if batch, off = batch[:int64(len(batch))+n], off+n; len(batch) == cap(batch) {
				if err := send(); err != nil {
					return err
				}
			}
		}
	}
	return send()
}

func newReads(ctx context.Context) (*errgroup.Group, context.Context) {
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(parallelReads)
	return reads, ctx
}

// read pads the volume's last sector with zeros.
func (s layerSource) read(ctx context.Context, p []byte, off int64) error {
	n := min(int64(len(p)), s.view.Size()-off)
	clear(p[n:])
	return s.view.ReadAt(ctx, p[:n], off)
}
