package guest

import (
	"context"
	"errors"
	"slices"
	"time"

	"aenv/runtime/guest/internal/control"
)

// ErrRefused marks a call that the daemon cannot serve, or is too old to know.
var ErrRefused = control.ErrRefused

// Range is a stretch of a file or a disk, in bytes.
type Range = control.Range

// CachedFile is a directory, or parts of a file.
type CachedFile = control.File

// KernelInfo returns the physical address at which the guest's kernel describes its
// own structures.
func (c *Client) KernelInfo(ctx context.Context) (uint64, error) {
	numbers, err := c.ask(ctx, &control.Request{Op: control.OpKernelInfo}, 1)
	if err != nil {
		return 0, wrap(err, "guest kernel info")
	}
	return uint64(numbers[0]), nil
}

// FreeSpace returns parts of a disk that its file system has free, also after a crash.
// It looks within sorted ranges, and lists at most 65,536.
func (c *Client) FreeSpace(ctx context.Context, disk int, within []Range) (free []Range, err error) {
	numbers, err := c.ask(ctx, &control.Request{Op: control.OpFreeSpace, Disk: disk, Ranges: within}, 0)
	for ; len(numbers) >= 2; numbers = numbers[2:] {
		free = append(free, Range{Offset: numbers[0], Length: numbers[1]})
	}
	return free, wrap(err, "guest free space")
}

// Preload reads files into the guest's cache, until all that it has ever preloaded
// comes to the budget. It returns the bytes that were not cached before.
func (c *Client) Preload(ctx context.Context, files []CachedFile, budget int64) (grown int64, err error) {
	const batchFiles, mostRanges = 256, 512 // with the longest paths they fit one request
	for batch := range slices.Chunk(slices.Clone(files), batchFiles) {
		for i, f := range batch {
			batch[i].Ranges = f.Ranges[:min(len(f.Ranges), mostRanges)]
		}
		numbers, err := c.ask(ctx, &control.Request{Op: control.OpPreload, Files: batch, Budget: budget}, 1)
		if err != nil {
			return grown, wrap(err, "guest preload")
		}
		grown += numbers[0]
	}
	return grown, nil
}

// ask makes a call that is answered with at least so many numbers.
func (c *Client) ask(ctx context.Context, req *control.Request, least int) ([]int64, error) {
	conn, err := c.dialControl(ctx, time.Now())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := exchange(ctx, conn, req); err != nil {
		return nil, err
	}
	numbers, err := control.ReadNumbers(conn)
	if err == nil && len(numbers) < least {
		return nil, errors.New("the answer is too short")
	}
	return numbers, err
}
