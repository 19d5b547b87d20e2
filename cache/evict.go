package cache

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

const (
	maxSegmentBytes = 1 << 30
	// blockSlack covers the rounding of a segment's files to blocks.
	blockSlack = 16 << 10
)

var errFull = fmt.Errorf("the disk is down to its reserve: %w", syscall.ENOSPC)

// budget holds the sizes that follow from the limit and the disk.
type budget struct {
	limit        int64
	segmentBytes int64
	maxSlots     uint32
	memtable     int64
	indexSlack   int64 // Badger's logs, and the tables that it may write before it is measured again
	reserve      int64 // left free on the disk
}

func newBudget(limit, diskSize int64) budget {
	b := budget{limit: limit, memtable: min(max(limit>>12, 1<<20), 16<<20)}
	// 64 segments or more make eviction gradual, and about 4096 at most bound the open files.
	b.segmentBytes = min(max(min(limit/64, 64<<20), limit/4096), maxSegmentBytes)
	b.maxSlots = uint32(b.segmentBytes >> 10)
	b.indexSlack = 4<<20 + 10*b.memtable
	b.reserve = max(min(diskSize/20, 2<<30), 2*b.indexSlack)
	return b
}

// charge is what a segment counts for. Tiny ones count for more, which bounds their number.
func (b budget) charge(s *segment) int64 { return max(s.size()+blockSlack, b.segmentBytes/4) }

// over reports whether need more bytes could take the directory past its limit.
func (d *disk) over(need int64) bool {
	need += d.indexSlack
	if d.index != nil {
		need += 2 * d.index.tableBytes() // compaction writes its output before it removes its input
	}
	for _, s := range d.order {
		need += d.charge(s)
	}
	return need > d.limit
}

// short reports whether need more bytes would cut into the disk's reserve.
func (d *disk) short(need int64) bool {
	free, _ := d.dir.space()
	return free-need < d.reserve
}

// indexHasRoom must hold before Badger writes. It writes through mappings, so a
// full disk would kill the process.
func (d *disk) indexHasRoom() bool { return !d.short(d.indexSlack - d.reserve) }

// makeRoom evicts until there is room to fill one segment, and for the next
// eviction to carry chunks into another.
func (d *disk) makeRoom() error { return d.shrink(2 * d.segmentBytes) }

func (d *disk) shrink(need int64) error {
	for chances := len(d.order); d.short(need) || d.over(need); chances-- {
		if len(d.order) == 0 {
			if d.over(need) {
				d.index.failed.Store(true) // it holds only leftovers, so start a new one
			}
			return errFull
		}
		if err := d.evict(d.order[0], chances > 0 && need > 0 && !d.short(0)); err != nil {
			return err
		}
	}
	return nil
}

// evict removes a segment. With spare set, its chunks that were used since it
// last came up get another round: they are copied forward, or if they are most
// of it, the segment itself goes to the back.
func (d *disk) evict(s *segment, spare bool) error {
	if s == d.active {
		d.finishActive()
	}
	records, whole := s.records()
	var used, unused []record
	var usedBytes int64
	for _, r := range records {
		if l, ok := d.index.get(r.digest); !ok || l != r.location {
			continue // a later copy replaced it
		}
		onDisk, inMemory := s.used.take(r.slot), d.memory.takeUse(r.digest)
		if spare && (onDisk || inMemory) && !s.dropped.get(r.slot) {
			used, usedBytes = append(used, r), usedBytes+int64(r.stored)+recordSize
		} else {
			unused = append(unused, r)
		}
	}
	if usedBytes > min(s.size(), d.segmentBytes)*3/4 {
		d.order = append(d.order[1:], s)
		_ = os.Chtimes(s.base+listSuffix, time.Time{}, time.Now()) // only the order after a restart depends on it
		return nil
	}
	left, err := d.carry(s, used)
	unused = append(unused, left...)
	d.forget(s)
	d.counts.evicted.Add(int64(len(unused)))
	room := d.indexHasRoom()
	d.inexact = d.inexact || !whole || !room
	if !room {
		return err
	}
	return errors.Join(err, d.index.delete(unused))
}

// carry copies chunks to the active segment, and returns those that it could not.
func (d *disk) carry(from *segment, records []record) (left []record, err error) {
	var moved []record
	for _, r := range records {
		before := len(moved)
		if stored, _ := d.readRecord(from, r); stored != nil && err == nil {
			moved, err = d.append(moved, r.digest, r.size, stored)
		}
		if len(moved) == before {
			left = append(left, r)
		}
	}
	return left, errors.Join(err, d.putIndex(moved))
}
