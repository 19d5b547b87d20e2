package main

import (
	"os"

	"golang.org/x/sys/unix"
)

// minWriteBehind keeps short runs for the final sync, which can merge them.
const minWriteBehind = 256 << 10

// writeBehind sends data on its way to the disk at once, so that little is left
// for the final sync.
type writeBehind struct{ *os.File }

func (f writeBehind) WriteAt(p []byte, off int64) (int, error) {
	n, err := f.File.WriteAt(p, off)
	if n >= minWriteBehind {
		_ = unix.SyncFileRange(int(f.Fd()), off, int64(n), unix.SYNC_FILE_RANGE_WRITE) // the sync reports failures
	}
	return n, err
}
