package posixfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// uncache frees the pages of a synced file, if it can.
func uncache(f *os.File) { _ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) }
