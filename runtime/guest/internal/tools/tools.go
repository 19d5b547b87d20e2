// Package tools finds programs, among them those that stand in for what an
// image lacks.
package tools

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// Dir shows the stand-ins. It is on no disk.
	Dir = "/run/aenv/bin"
	// DefaultPath is the PATH of a sandbox that sets none.
	DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// Find returns the program that name means in a PATH; the daemon has none of its own.
func Find(name, search string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(search) {
		if path := filepath.Join(dir, name); filepath.IsAbs(path) && Executable(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("%q is not in PATH %s", name, search)
}

// Shell returns wanted, or else the best shell that there is.
func Shell(wanted, search string) (string, error) {
	if Executable(wanted) {
		return wanted, nil
	}
	for _, name := range []string{filepath.Base(wanted), "/bin/sh", Dir + "/sh"} {
		if path, err := Find(name, search); err == nil && Executable(path) {
			return path, nil
		}
	}
	return "", errors.New("the image has no shell, and the node was set up without the BusyBox that stands in for one")
}

// Executable tells whether path is a file that root may run.
func Executable(path string) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Mode&0o111 != 0
}
