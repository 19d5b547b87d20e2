package blockd

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"aenv/blockdev/internal/fusefs"
	"aenv/blockdev/internal/guestmem"
	"aenv/blockdev/internal/stack"
	"aenv/cache"
	"aenv/repo"
	"aenv/repo/staging"
)

const (
	// minFreeSearch is the fewest pages among which the free ones are looked for.
	minFreeSearch = 1024
	// localTimeout matters only if the store fails while a layer's root is not on the node.
	localTimeout = 2 * time.Second
)

// onNode is the committed data that the node has, as a staging.Cached.
type onNode struct{ *server }

func (n onNode) Chunks(ctx context.Context, v repo.Volume, from, to int64) []repo.Chunk {
	ctx, v.Remote = cache.NoFetch(ctx), nil
	volume, err := n.reader.Volume(ctx, v)
	if err != nil {
		return nil
	}
	var chunks []repo.Chunk
	for e := range volume.Extents(ctx, from, to-from) {
		if e.Chunk != nil {
			chunks = append(chunks, *e.Chunk)
		}
	}
	return chunks
}

func (n onNode) Chunk(ctx context.Context, c repo.Chunk) []byte {
	if plain, err := n.cache.ReadChunks(cache.NoFetch(ctx), []repo.Chunk{c}); err == nil {
		return plain[0]
	}
	return nil
}

// unused finds the staged pages of a memory that its guest has freed.
func (s *server) unused(memory *staging.Layer, of repo.Machine) *roaring.Bitmap {
	files, _ := memory.View(nil)
	return s.freeAmong(memory, of.KernelInfo, stagedPages(files, memory.Size()))
}

func (s *server) freeAmong(memory *staging.Layer, kernelInfo uint64, pages *roaring.Bitmap) *roaring.Bitmap {
	if kernelInfo == 0 || pages.GetCardinality() < minFreeSearch {
		return roaring.New()
	}
	ctx, cancel := context.WithTimeout(cache.NoFetch(s.ctx), localTimeout)
	defer cancel()
	volume := stack.New(s.reader, memory, nil)
	if volume.Prepare(ctx) != nil {
		return roaring.New()
	}
	local := cache.NoFetch(s.ctx)
	free, err := guestmem.Free(func(p []byte, off int64) error { return volume.ReadAt(local, p, off) }, kernelInfo, pages)
	if err != nil {
		if !errors.Is(err, cache.ErrMiss) {
			slog.Warn("cannot find a guest's free pages", "error", err)
		}
		return roaring.New()
	}
	return free
}

func stagedPages(files []staging.File, size int64) *roaring.Bitmap {
	pages := roaring.New()
	for _, f := range files {
		for from, to := f.Next(0, size); from < to; from, to = f.Next(to, size) {
			addPages(pages, from, to)
		}
	}
	return pages
}

// addPages adds those that [from, to) touches.
func addPages(pages *roaring.Bitmap, from, to int64) {
	pages.AddRange(uint64(from/pageSize), uint64((to+pageSize-1)/pageSize))
}

// pageExtents lists pages as if they were packed into a file.
func pageExtents(pages *roaring.Bitmap) (extents []Extent) {
	var packed int64
	for from, to := range pages.Ranges() {
		e := Extent{Offset: int64(from) * pageSize, Length: (int64(to) - int64(from)) * pageSize, FileOffset: packed}
		extents, packed = append(extents, e), packed+e.Length
	}
	return extents
}

// diskReads remembers the pages that a guest has lately read from a disk. Those
// beyond two memories' worth cannot be in its cache any more.
type diskReads struct {
	fusefs.Device
	memoryBytes int64
	demand      *demand // may be nil

	mu              sync.Mutex
	lately, earlier roaring.Bitmap
	bytes           int64 // in lately, with repeats
}

func (d *diskReads) ReadAt(ctx context.Context, p []byte, off int64) error {
	if err := d.Device.ReadAt(ctx, p, off); err != nil {
		return err
	}
	d.demand.note(off, off+int64(len(p)))
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.bytes += max(int64(len(p)), pageSize); d.bytes > d.memoryBytes {
		d.lately, d.earlier, d.bytes = roaring.Bitmap{}, d.lately, 0
	}
	addPages(&d.lately, off, off+int64(len(p)))
	return nil
}

// take returns the pages, and starts afresh.
func (d *diskReads) take() *roaring.Bitmap {
	d.mu.Lock()
	defer d.mu.Unlock()
	pages := roaring.Or(&d.lately, &d.earlier)
	d.lately, d.earlier, d.bytes = roaring.Bitmap{}, roaring.Bitmap{}, 0
	return pages
}
