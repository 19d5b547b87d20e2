package pages

import (
	"context"
	"fmt"
	"os"
	goruntime "runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"aenv/runtime"
)

// Apply writes a patch over the memory of a guest that has not run yet. Its pages do
// not count as changed.
func (t *Tracker) Apply(ctx context.Context, patch runtime.Patch) error {
	if len(patch.Extents) == 0 {
		return nil
	}
	regions, err := findMemory(t.pid, t.memory)
	if err != nil {
		return err
	}
	var spans []span
	var packed int64
	for _, e := range patch.Extents {
		if e.FileOffset != packed || e.Offset < 0 || e.Length > t.memory.Size-e.Offset || (e.Offset|e.Length)%pageSize != 0 {
			return fmt.Errorf("a patch's extent at %d is not whole pages of memory, or not next in its file", e.Offset)
		}
		packed += e.Length
		for _, r := range regions {
			if from, to := max(e.Offset, r.offset), min(e.Offset+e.Length, r.offset+r.length); from < to {
				spans = append(spans, r.slice(from-r.offset, to-from))
			}
		}
	}
	c := &copier{pid: t.pid, seed: t.seed, hashes: make([]uint64, t.memory.Size/pageSize)}
	done := make(chan error, 1) // a read that waits for the store cannot be interrupted
	go func() { done <- c.patchAll(ctx, split(spans), patch.File, packed) }()
	select {
	case err = <-done:
		t.hashes = c.hashes
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *copier) patchAll(ctx context.Context, batches [][]span, path string, size int64) error {
	// os.Open would poll the file, which holds up the whole program while a FUSE
	// server does not answer.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	c.file = os.NewFile(uintptr(fd), path)
	defer c.file.Close()
	workers, ctx := errgroup.WithContext(ctx)
	count := min(maxWorkers, goruntime.GOMAXPROCS(0), len(batches))
	for first := range count {
		workers.Go(func() (err error) {
			buf := make([]byte, batchBytes)
			for i := first; i < len(batches) && err == nil; i += count {
				off := int64(i) * batchBytes
				err = c.patch(ctx, batches[i], off, buf[:min(batchBytes, size-off)])
			}
			return err
		})
	}
	return workers.Wait()
}

func (c *copier) patch(ctx context.Context, batch []span, off int64, data []byte) error {
	if _, err := c.file.ReadAt(data, off); err != nil {
		return fmt.Errorf("read a patch: %w", err)
	}
	if err := ctx.Err(); err != nil { // the process may be gone, and its ID another's
		return err
	}
	if _, err := c.transfer(unix.ProcessVMWritev, batch, data); err != nil {
		return err
	}
	for _, s := range batch {
		for offset := s.offset; offset < s.offset+s.length; offset, data = offset+pageSize, data[pageSize:] {
			c.changed(offset, data[:pageSize])
		}
	}
	return nil
}
