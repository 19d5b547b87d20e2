package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
)

// readBusyBox returns nil unless the kernel comes with one.
func readBusyBox(kernel string, isTree bool) ([]byte, error) {
	if !isTree {
		kernel = filepath.Dir(kernel)
	}
	path := filepath.Join(kernel, "busybox")
	program, err := readStatic(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return program, nil
}

// appendBusyBox adds the shell for images without one.
func appendBusyBox(archive, program []byte) []byte {
	if program == nil {
		return archive
	}
	return appendEntries(archive,
		entry{name: "standins", mode: syscall.S_IFDIR | 0o755},
		entry{name: "standins/busybox", mode: syscall.S_IFREG | 0o755, data: program},
	)
}
