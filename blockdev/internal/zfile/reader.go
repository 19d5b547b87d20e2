package zfile

import (
	"context"
	"fmt"
)

const (
	// group blocks share one absolute offset, so that a block costs little more
	// memory than its length.
	group = 64
	// tableStep entries are read at a time: memory follows the bytes that really
	// arrive, not those that a header promises.
	tableStep = 1 << 20
)

// ReadFunc fills all of p from an offset, or fails.
type ReadFunc func(ctx context.Context, p []byte, off int64) error

// Reader gives the plain bytes of a ZFile. Its methods may run concurrently.
type Reader struct {
	read    ReadFunc
	header  header
	lengths []uint32
	starts  []int64 // of each group
}

// Open reads the jump table of a ZFile of the given size.
func Open(ctx context.Context, read ReadFunc, size int64) (*Reader, error) {
	if size < 2*headerSize {
		return nil, invalid("only %d bytes", size)
	}
	r := &Reader{read: read}
	if err := r.readHeader(ctx, 0, flagHeader, flagHeader); err != nil {
		return nil, fmt.Errorf("header: %w", err)
	}
	if r.header.flags&flagRewritten == 0 {
		if err := r.readHeader(ctx, size-headerSize, flagHeader|flagData|flagSealed, flagData|flagSealed); err != nil {
			return nil, fmt.Errorf("trailer, which a truncated file lacks: %w", err)
		}
	}
	if err := r.header.check(uint64(size)); err != nil {
		return nil, err
	}
	if err := r.readTable(ctx); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Reader) readHeader(ctx context.Context, off int64, mask, flags uint64) (err error) {
	b := make([]byte, headerSize)
	if err := r.read(ctx, b, off); err != nil {
		return err
	}
	if r.header, err = decodeHeader(b); err == nil && r.header.flags&mask != flags {
		return invalid("wrong flags %#x", r.header.flags)
	}
	return err
}

func (r *Reader) readTable(ctx context.Context) error {
	h, at, crc := r.header, int64(headerSize), uint32(0)
	buf := make([]byte, 4*min(h.blocks, tableStep))
	for done := uint64(0); done < h.blocks; done += tableStep {
		part := buf[:4*min(h.blocks-done, tableStep)]
		if err := r.read(ctx, part, int64(h.tableOffset+4*done)); err != nil {
			return fmt.Errorf("jump table: %w", err)
		}
		for crc = checksum(crc, part); len(part) > 0; part = part[4:] {
			n := le.Uint32(part)
			if n == 0 || h.blockCRCs && n <= crcSize || int64(n) > int64(maxStored(int(h.blockSize))) {
				return invalid("the jump table gives block %d a length of %d", len(r.lengths), n)
			}
			if len(r.lengths)%group == 0 {
				r.starts = append(r.starts, at)
			}
			r.lengths, at = append(r.lengths, n), at+int64(n)
		}
	}
	if h.flags&flagCRCs != 0 && crc != h.tableCRC {
		return invalid("the jump table has a wrong CRC")
	}
	if at != int64(h.tableOffset) {
		return invalid("the blocks end at %d, but the jump table starts at %d", at, h.tableOffset)
	}
	return nil
}

// Size is the length of the plain stream.
func (r *Reader) Size() int64 { return int64(r.header.size) }

func (r *Reader) start(block int64) int64 {
	at := r.starts[block/group]
	for _, n := range r.lengths[block/group*group : block] {
		at += int64(n)
	}
	return at
}

// ReadAt fills all of p with one read of the stored bytes, and checks the CRC of
// each block that has one.
func (r *Reader) ReadAt(ctx context.Context, p []byte, off int64) error {
	if off < 0 || int64(len(p)) > r.Size()-off {
		return invalid("%d bytes at %d lie outside its %d bytes", len(p), off, r.Size())
	} else if len(p) == 0 {
		return nil
	}
	size, end := int64(r.header.blockSize), off+int64(len(p))
	first, last := off/size, (end-1)/size
	start := r.start(first)
	stored := make([]byte, r.start(last)+int64(r.lengths[last])-start)
	if err := r.read(ctx, stored, start); err != nil {
		return err
	}
	for block := first; block <= last; block++ {
		from, to, n := block*size, min((block+1)*size, r.Size()), r.lengths[block]
		var err error
		if from >= off && to <= end {
			err = r.decode(p[from-off:to-off], stored[:n])
		} else {
			plain := make([]byte, to-from)
			err = r.decode(plain, stored[:n])
			copy(p[max(from-off, 0):], plain[max(off-from, 0):])
		}
		if err != nil {
			return invalid("block %d is damaged: %v", block, err)
		}
		stored = stored[n:]
	}
	return nil
}

func (r *Reader) decode(plain, stored []byte) error {
	if r.header.blockCRCs {
		want := le.Uint32(stored[len(stored)-crcSize:])
		stored = stored[:len(stored)-crcSize]
		if got := checksum(blockSeed, stored); got != want {
			return fmt.Errorf("its CRC is %08x, not %08x", got, want)
		}
	}
	return r.header.algorithm.inflate(plain, stored)
}
