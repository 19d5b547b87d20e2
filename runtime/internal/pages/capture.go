package pages

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"os"
	goruntime "runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"aenv/runtime"
)

const (
	// A batch stays in the CPU's cache between being read and written, and has
	// fewer runs than one system call takes.
	batchBytes = 1 << 20
	maxWorkers = 4
)

// Tracker captures the memory of one VMM. Its calls must not overlap.
type Tracker struct {
	pid    int
	memory Memory
	seed   maphash.Seed
	// hashes has each page's content at the last capture, or 0 for a page that
	// was in none. It is nil if that is unknown.
	hashes []uint64
}

// NewTracker follows a process that maps a guest's memory.
func NewTracker(pid int, memory Memory) *Tracker {
	return &Tracker{pid: pid, memory: memory, seed: maphash.MakeSeed()}
}

// Capture packs a frozen guest's changed pages into the new file to.Memory.
// After a failure the next capture is cumulative.
func (t *Tracker) Capture(ctx context.Context, to runtime.Capture) ([]runtime.Extent, error) {
	hashes := t.hashes
	t.hashes = nil
	if to.Cumulative {
		hashes = nil
	}
	if hashes == nil && !to.Last {
		hashes = make([]uint64, t.memory.Size/pageSize)
	}
	for _, e := range *cmp.Or(to.Stale, new([]runtime.Extent)) {
		if hashes != nil {
			clear(hashes[e.Offset/pageSize : (e.Offset+e.Length)/pageSize])
		}
	}
	mappings, err := findMemory(t.pid, t.memory)
	if err != nil {
		return nil, err
	}
	written, err := anonymous(t.pid, mappings)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(to.Memory, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	c := copier{pid: t.pid, seed: t.seed, hashes: hashes, file: file}
	extents, err := c.copyAll(ctx, split(written))
	if err = errors.Join(err, file.Close()); err != nil {
		return nil, err
	}
	// The scan of a dying process ends early and without an error.
	if _, err := c.transfer(unix.ProcessVMReadv, []span{mappings[0].slice(0, 1)}, make([]byte, 1)); err != nil {
		return nil, err
	}
	if !to.Last {
		t.hashes = hashes
	}
	return extents, nil
}

// split groups spans into batches of batchBytes, cutting them where needed.
func split(spans []span) [][]span {
	var batches [][]span
	var room int64
	for _, s := range spans {
		for s.length > 0 {
			if room == 0 {
				batches, room = append(batches, nil), batchBytes
			}
			n := min(room, s.length)
			batches[len(batches)-1] = append(batches[len(batches)-1], s.slice(0, n))
			s, room = s.slice(n, s.length-n), room-n
		}
	}
	return batches
}

// copier moves batches from the process to the end of the file.
type copier struct {
	pid    int
	seed   maphash.Seed
	hashes []uint64 // nil keeps every page
	file   *os.File
	end    atomic.Int64
}

func (c *copier) copyAll(ctx context.Context, batches [][]span) ([]runtime.Extent, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	results := make([][]runtime.Extent, len(batches))
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(maxWorkers, goruntime.GOMAXPROCS(0), len(batches)) {
		workers.Go(func() {
			buf := make([]byte, batchBytes)
			for i := next.Add(1) - 1; i < int64(len(batches)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				var err error
				if results[i], err = c.copy(batches[i], buf); err != nil {
					fail(err)
				}
			}
		})
	}
	workers.Wait()
	var extents []runtime.Extent
	for _, result := range results {
		for _, e := range result {
			extents = extend(extents, e)
		}
	}
	return extents, context.Cause(ctx)
}

func (c *copier) copy(batch []span, buf []byte) ([]runtime.Extent, error) {
	data, err := c.transfer(unix.ProcessVMReadv, batch, buf)
	if err != nil {
		return nil, err
	}
	extents, data := c.keepChanged(batch, data)
	at := c.end.Add(int64(len(data))) - int64(len(data))
	for i := range extents {
		extents[i].FileOffset += at
	}
	_, err = c.file.WriteAt(data, at)
	return extents, err
}

// transfer reads or writes a batch in the process, and returns that much of buf.
func (c *copier) transfer(call func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), batch []span, buf []byte) ([]byte, error) {
	remote := make([]unix.RemoteIovec, len(batch))
	total := 0
	for i, s := range batch {
		remote[i] = unix.RemoteIovec{Base: uintptr(s.address), Len: int(s.length)}
		total += int(s.length)
	}
	local := []unix.Iovec{{Base: &buf[0]}}
	local[0].SetLen(total)
	n, err := call(c.pid, local, remote, 0)
	if err == nil && n != total {
		err = fmt.Errorf("got %d of %d bytes", n, total)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the memory of process %d: %w", c.pid, err)
	}
	return buf[:total], nil
}

// keepChanged moves the changed pages to the front of data and returns them,
// with extents that count from there.
func (c *copier) keepChanged(batch []span, data []byte) ([]runtime.Extent, []byte) {
	var extents []runtime.Extent
	var from, to int64
	for _, s := range batch {
		for offset := s.offset; offset < s.offset+s.length; offset, from = offset+pageSize, from+pageSize {
			page := data[from : from+pageSize]
			if !c.changed(offset, page) {
				continue
			}
			if to != from {
				copy(data[to:], page)
			}
			extents = extend(extents, runtime.Extent{Offset: offset, Length: pageSize, FileOffset: to})
			to += pageSize
		}
	}
	return extents, data[:to]
}

func (c *copier) changed(offset int64, page []byte) bool {
	if c.hashes == nil {
		return true
	}
	hash := max(maphash.Bytes(c.seed, page), 1)
	known := &c.hashes[offset/pageSize]
	changed := *known != hash
	*known = hash
	return changed
}

// extend appends e, as part of the last extent if it continues that.
func extend(extents []runtime.Extent, e runtime.Extent) []runtime.Extent {
	if len(extents) > 0 {
		last := &extents[len(extents)-1]
		if last.Offset+last.Length == e.Offset && last.FileOffset+last.Length == e.FileOffset {
			last.Length += e.Length
			return extents
		}
	}
	return append(extents, e)
}
