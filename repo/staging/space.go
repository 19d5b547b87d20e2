package staging

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"syscall"
	"time"
)

// ErrFull means that there is no room for another capture until others have been
// committed or dropped.
var ErrFull = errors.New("staging is full")

const (
	// headroom is the free space that reservations leave to running guests.
	headroom = 128 << 20
	// With more than manyRuns, the uppers are measured at most once in uppersGoodFor.
	manyRuns, uppersGoodFor = 16, time.Second
)

type upperSize struct {
	sync.Mutex
	bytes     int64
	goodUntil time.Time
}

func allocated(info fs.FileInfo) int64 {
	return info.Sys().(*syscall.Stat_t).Blocks * 512
}

func (a *Area) upperBytes() (int64, error) {
	entries, err := os.ReadDir(a.path(uppersDir))
	var total int64
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil { // else it was sealed or removed meanwhile
			total += allocated(info)
		}
	}
	return total, err
}

// recentUpperBytes lets many captures of many runs share one look at the uppers.
func (a *Area) recentUpperBytes() (_ int64, err error) {
	u := &a.uppers
	u.Lock()
	defer u.Unlock()
	if began := time.Now(); began.After(u.goodUntil) {
		if u.bytes, err = a.upperBytes(); err == nil && a.lineageCount() > manyRuns {
			u.goodUntil = began.Add(uppersGoodFor)
		}
	}
	return u.bytes, err
}

func (a *Area) lineageCount() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.lineages)
}

// Bytes returns the size of the blocks allocated to uppers and sealed files.
func (a *Area) Bytes() (int64, error) {
	uppers, err := a.upperBytes()
	a.mu.Lock()
	defer a.mu.Unlock()
	return uppers + a.bytes, err
}

// reserve adds need to a.reserved, or gives ErrFull.
func (a *Area) reserve(need int64) error {
	uppers, err := a.recentUpperBytes()
	if err != nil {
		return err
	}
	var stat syscall.Statfs_t
	if err := syscall.Statfs(a.cfg.Dir, &stat); err != nil {
		return &fs.PathError{Op: "statfs", Path: a.cfg.Dir, Err: err}
	}
	free := int64(stat.Bavail * uint64(stat.Bsize))

	a.mu.Lock()
	defer a.mu.Unlock()
	switch used := uppers + a.bytes; {
	case a.cfg.Bytes > 0 && used+a.reserved+need > a.cfg.Bytes:
		err = fmt.Errorf("%w: a capture may need %d MiB; of %d MiB, %d are used and %d reserved",
			ErrFull, need>>20, a.cfg.Bytes>>20, used>>20, a.reserved>>20)
	case a.reserved+need+headroom > free:
		err = fmt.Errorf("%w: a capture may need %d MiB; %s has %d MiB free, of which %d are reserved",
			ErrFull, need>>20, a.cfg.Dir, free>>20, (a.reserved+headroom)>>20)
	default:
		a.reserved += need
		return nil
	}
	// Nobody will ask to commit the files that only runs still hold.
	for l := range a.lineages {
		if l.orphaned() {
			a.settle(l.tops)
		}
	}
	return err
}

// classify marks a full disk as ErrFull.
func classify(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}
