// Package tree turns a file or a directory into a tar stream and back. A
// stream's first entry is the top of its tree.
package tree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"
	"time"
)

// Totals say what a stream held.
type Totals struct {
	Files   int      `json:"files"` // links count, directories do not
	Bytes   int64    `json:"bytes"`
	Skipped []string `json:"skipped,omitempty"` // devices, sockets and pipes
}

// headerOf describes a local file under another name, without its owner. It is
// nil for anything but a regular file, a directory or a symbolic link.
func headerOf(local, name string, info fs.FileInfo) (h *tar.Header, err error) {
	h = &tar.Header{Name: name, Mode: tarMode(info.Mode()), ModTime: info.ModTime().Truncate(time.Second)}
	switch info.Mode().Type() {
	case 0:
		h.Typeflag, h.Size = tar.TypeReg, info.Size()
	case fs.ModeDir:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
	case fs.ModeSymlink:
		h.Typeflag, h.Mode = tar.TypeSymlink, 0o777
		h.Linkname, err = os.Readlink(local)
	default:
		return nil, nil
	}
	return h, err
}

// tarMode spells a mode as a tar does.
func tarMode(mode fs.FileMode) int64 {
	bits := int64(mode.Perm())
	for i, flag := range []fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if mode&flag != 0 {
			bits |= 0o1000 << i
		}
	}
	return bits
}

// copyFile writes the first size bytes of a local file.
func copyFile(w io.Writer, local string, size int64) error {
	f, err := os.Open(local)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err = io.CopyN(w, f, size); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was read", local)
	}
	return err
}

// Measure returns what Pack would write.
func Measure(source string) (Totals, error) {
	return walk(source, ".", func(string, *tar.Header) error { return nil })
}

// Pack writes source under the given name. If source is a link, it is followed;
// links below it are kept. The files' bytes also go to progress.
func Pack(w, progress io.Writer, source, name string) (Totals, error) {
	archive := tar.NewWriter(w)
	totals, err := walk(source, name, func(local string, h *tar.Header) error {
		if err := archive.WriteHeader(h); err != nil || h.Typeflag != tar.TypeReg {
			return err
		}
		return copyFile(io.MultiWriter(archive, progress), local, h.Size)
	})
	if err != nil {
		return totals, err
	}
	return totals, archive.Close()
}

func walk(source, name string, visit func(local string, h *tar.Header) error) (totals Totals, err error) {
	if source, err = filepath.EvalSymlinks(source); err != nil {
		return totals, err
	}
	linked := map[string]string{} // the first name of each file that has several
	err = filepath.Walk(source, func(local string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		below, err := filepath.Rel(source, local)
		if err != nil {
			return err
		}
		h, err := headerOf(local, path.Join(name, below), info)
		if h == nil || err != nil {
			totals.Skipped = append(totals.Skipped, local)
			return err
		}
		if stat, ok := info.Sys().(*syscall.Stat_t); ok && stat.Nlink > 1 && h.Typeflag == tar.TypeReg {
			inode := fmt.Sprint(stat.Dev, stat.Ino)
			if first, seen := linked[inode]; seen {
				h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
			} else {
				linked[inode] = h.Name
			}
		}
		if !info.IsDir() {
			totals.Files++
			totals.Bytes += h.Size
		}
		return visit(local, h)
	})
	return totals, err
}
