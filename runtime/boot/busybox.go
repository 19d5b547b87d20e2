package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
)

// appendBusyBox adds the shell for images without one, if the kernel comes with it.
func appendBusyBox(archive []byte, kernel string, isTree bool) ([]byte, error) {
	if !isTree {
		kernel = filepath.Dir(kernel)
	}
	path := filepath.Join(kernel, "busybox")
	program, err := readStatic(path)
	if errors.Is(err, fs.ErrNotExist) {
		return archive, nil
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return appendEntries(archive,
		entry{name: "standins", mode: syscall.S_IFDIR | 0o755},
		entry{name: "standins/busybox", mode: syscall.S_IFREG | 0o755, data: program},
	), nil
}
