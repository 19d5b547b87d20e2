package cache

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"aenv/repo"
)

// disk is the disk tier. Anyone may call read; all else is the filler's.
type disk struct {
	dir    *directory
	memory *memory
	counts *counters
	budget
	size atomic.Int64 // of the segments

	mu       sync.RWMutex // never held across a write or a read of a segment
	index    *index
	segments map[uint64]*segment // an index entry counts only if its segment is here

	order   []*segment // next victim first
	active  *segment   // being appended to, or nil
	nextID  uint64
	inexact bool // the index lacks entries or has leftovers, and must not be sealed
}

func openDisk(dir *directory, limit int64, m *memory, counts *counters) (*disk, error) {
	if err := dir.claim(); err != nil {
		return nil, err
	}
	_, total := dir.space()
	d := &disk{dir: dir, memory: m, counts: counts, budget: newBudget(limit, total), segments: map[uint64]*segment{}}
	sealed := dir.unseal()
	segments, err := loadSegments(dir)
	if err != nil {
		return nil, err
	}
	for _, s := range segments {
		d.adopt(s)
	}
	if err := d.openIndex(sealed); err != nil {
		for _, s := range d.order {
			s.close()
		}
		return nil, err
	}
	return d, nil
}

// openIndex keeps the index that Close left only if nothing has changed since,
// and if it leaves room for data under the present limit.
func (d *disk) openIndex(sealed bool) (err error) {
	path := d.dir.join(indexName)
	if sealed && !d.short(0) && d.size.Load() <= d.limit {
		if d.index, err = openIndex(path, d.memtable); err == nil {
			return nil
		}
	}
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	d.inexact = true
	for len(d.order) > 0 && (d.short(0) || d.over(0)) {
		d.forget(d.order[0])
	}
	if d.short(0) {
		return errFull
	}
	d.index, err = openIndex(path, d.memtable)
	return err
}

// rebuild fills a new index from the segments' lists, while reads go on.
func (d *disk) rebuild(ctx context.Context) error {
	if !d.inexact {
		return d.makeRoom()
	}
	if len(d.order) > 0 {
		d.counts.rebuilds.Add(1)
	}
	for _, id := range slices.Sorted(maps.Keys(d.segments)) { // a later copy wins
		if err := ctx.Err(); err != nil {
			return err
		}
		if s := d.segments[id]; s != nil {
			records, _ := s.records()
			if err := errors.Join(d.putIndex(records), d.shrink(0)); err != nil {
				d.index.failed.Store(true)
				return err
			}
		}
	}
	d.inexact = false
	return d.makeRoom()
}

func (d *disk) find(digest repo.Digest) (*segment, record) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if len(d.segments) == 0 {
		return nil, record{}
	}
	l, ok := d.index.get(digest)
	s := d.segments[l.segment]
	if !ok || s == nil || !s.dropped.holds(l.slot) || s.dropped.get(l.slot) {
		return nil, record{}
	}
	return s, record{digest, l}
}

// read returns a chunk's verified forms, or nil.
func (d *disk) read(c repo.Chunk) (stored, plain []byte) {
	s, r := d.find(c.Digest)
	if s == nil || r.size != c.Size {
		return nil, nil
	}
	s.used.set(r.slot)
	return d.readRecord(s, r)
}

// readRecord drops and counts a chunk that cannot be read back.
func (d *disk) readRecord(s *segment, r record) (stored, plain []byte) {
	stored, plain, err := s.read(r)
	if err == nil {
		return stored, plain
	}
	if evicted := errors.Is(err, os.ErrClosed); !evicted && !s.dropped.set(r.slot) {
		d.counts.damaged.Add(1)
	}
	return nil, nil
}

// touch marks a chunk as used, and reports whether it is there.
func (d *disk) touch(digest repo.Digest) bool {
	s, r := d.find(digest)
	if s != nil {
		s.used.set(r.slot)
	}
	return s != nil
}

// write stores fills until one fails, and returns how many are on disk.
func (d *disk) write(fills []fill) (kept int, err error) {
	if d.lost() {
		return 0, errLost
	}
	if d.short(d.segmentBytes) {
		if err := d.makeRoom(); err != nil {
			return 0, err
		}
	}
	for len(fills) > 0 && err == nil {
		if !d.fits(fills[0].stored) {
			if err := d.makeRoom(); err != nil {
				return kept, err
			}
		}
		var n int
		fills, n, err = d.writeSome(fills)
		kept += n
	}
	return kept, err
}

// writeSome stores fills, data first and index second, until a segment is full.
func (d *disk) writeSome(fills []fill) (rest []fill, kept int, err error) {
	var records []record
	for ; len(fills) > 0 && err == nil; fills = fills[1:] {
		p := fills[0]
		if d.touch(p.chunk.Digest) {
			kept++
			continue
		}
		if len(records) > 0 && !d.fits(p.stored) {
			break
		}
		if len(p.stored) > repo.MaxChunk || !p.verified && decode(p.chunk, p.stored) == nil {
			continue
		}
		records, err = d.append(records, p.chunk.Digest, p.chunk.Size, p.stored)
	}
	if err := d.putIndex(records); err != nil {
		return nil, kept, err
	}
	return fills, kept + len(records), err
}

func (d *disk) fits(stored []byte) bool {
	s := d.active
	return s != nil && s.slots < d.maxSlots && s.size()+int64(len(stored))+recordSize <= d.segmentBytes
}

// append adds a chunk to the active segment or a new one, and its record to records.
func (d *disk) append(records []record, digest repo.Digest, size uint32, stored []byte) ([]record, error) {
	if !d.fits(stored) {
		d.finishActive()
		s, err := createSegment(d.dir, d.nextID, d.maxSlots)
		if err != nil {
			d.nextID++
			return records, err
		}
		d.adopt(s)
		d.active = s
	}
	before := d.active.size()
	r, err := d.active.append(digest, size, stored)
	d.size.Add(d.active.size() - before)
	if err != nil {
		d.finishActive()
		return records, err
	}
	return append(records, r), nil
}

func (d *disk) finishActive() {
	if d.active != nil {
		d.active.finish()
		d.active = nil
	}
}

func (d *disk) putIndex(records []record) error {
	if len(records) > 0 && !d.indexHasRoom() {
		d.inexact = true
		return errFull
	}
	return d.index.put(records)
}

func (d *disk) adopt(s *segment) {
	d.mu.Lock()
	d.segments[s.id] = s
	d.mu.Unlock()
	d.order = append(d.order, s)
	d.nextID = max(d.nextID, s.id+1)
	d.size.Add(s.size())
}

// forget hides a segment from look-ups, and then removes its files.
func (d *disk) forget(s *segment) {
	d.mu.Lock()
	delete(d.segments, s.id)
	d.mu.Unlock()
	d.order = slices.DeleteFunc(d.order, func(o *segment) bool { return o == s })
	d.size.Add(-s.size())
	if d.active == s {
		d.active = nil
	}
	s.remove()
}

// lost reports whether this disk must be closed and opened again.
func (d *disk) lost() bool { return d.index.failed.Load() || !d.dir.intact() }

func (d *disk) close() error {
	for !d.indexHasRoom() && len(d.order) > 0 {
		d.forget(d.order[0])
		d.inexact = true
	}
	d.mu.Lock()
	d.segments = nil
	d.mu.Unlock()
	for _, s := range d.order {
		s.close()
	}
	if !d.indexHasRoom() {
		return errFull // Badger stays open and idle: its last flush would be a SIGBUS
	}
	lost := d.lost()
	err := d.index.close()
	if lost || d.lost() {
		return os.RemoveAll(d.index.path)
	}
	if err != nil || d.inexact {
		return err
	}
	return d.dir.seal()
}
