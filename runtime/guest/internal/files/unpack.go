package files

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"aenv/runtime/guest/internal/caller"
)

// unpacker writes the entries of one archive.
type unpacker struct {
	owner *caller.Caller
	mode  *uint32 // overrides the archive's
	// place returns the path for an entry's clean name, or "" to leave it out.
	place func(name string, isDir bool) (string, error)

	links   map[string]bool // those it made, which it never writes through
	implied map[string]bool // directories that it made before their entries came
	parent  string          // of the last entry; it exists
	buffer  []byte
	count   int
}

func (u *unpacker) unpack(body io.Reader) error {
	buffered := bufio.NewReaderSize(body, 64<<10)
	stream := io.Reader(buffered)
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		var err error
		if stream, err = gzip.NewReader(buffered); err != nil {
			return unreadable(err)
		}
	}
	u.links, u.implied, u.buffer = map[string]bool{}, map[string]bool{}, make([]byte, 128<<10)
	for archive := tar.NewReader(stream); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// gzip's checksum comes last, but for the padding that BSD's tar adds.
			if _, err := io.Copy(io.Discard, stream); !errors.Is(err, gzip.ErrHeader) {
				return unreadable(err)
			}
			return nil
		}
		if err != nil {
			return unreadable(err)
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		target, err := u.target(header.Name, header.Typeflag == tar.TypeDir)
		if err == nil && target != "" {
			u.count++
			err = u.write(target, header, archive)
		}
		if err != nil {
			return err
		}
	}
}

func unreadable(err error) error {
	if err == nil {
		return nil
	}
	return invalid("read the tar archive: %w", err)
}

func (u *unpacker) target(name string, isDir bool) (string, error) {
	if slices.Contains(strings.Split(name, "/"), "..") {
		return "", invalid("the archive's entry %q has '..' in its name", name)
	}
	target, err := u.place(path.Clean(strings.TrimLeft(name, "/")), isDir)
	for dir := filepath.Dir(target); len(dir) > 1; dir = filepath.Dir(dir) {
		if u.links[dir] {
			return "", invalid("the archive's entry %q lies below one of its symbolic links", name)
		}
	}
	return target, err
}

func (u *unpacker) write(target string, header *tar.Header, content io.Reader) error {
	if err := u.makeParent(filepath.Dir(target)); err != nil {
		return err
	}
	mode := uint32(header.Mode & 0o7777)
	if u.mode != nil {
		mode = *u.mode
	}
	switch header.Typeflag {
	case tar.TypeDir:
		return u.writeDir(target, mode)
	case tar.TypeReg, tar.TypeGNUSparse:
		return replace(target, func() error { return u.writeFile(target, mode, header.ModTime, content) })
	case tar.TypeSymlink:
		u.links[target], u.parent = true, ""
		if err := replace(target, func() error { return os.Symlink(header.Linkname, target) }); err != nil {
			return err
		}
		return os.Lchown(target, int(u.owner.UID), int(u.owner.GID))
	case tar.TypeLink:
		return u.writeHardLink(target, header)
	default:
		return invalid("the archive's entry %q is not a file, a directory or a link", header.Name)
	}
}

func (u *unpacker) makeParent(dir string) error {
	if dir == u.parent {
		return nil
	}
	for missing := dir; ; missing = filepath.Dir(missing) {
		if _, err := os.Lstat(missing); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		u.implied[missing] = true
	}
	u.parent = dir
	return u.owner.MkdirAll(dir)
}

// writeDir leaves alone a directory, or a link to one, that was there before.
func (u *unpacker) writeDir(target string, mode uint32) error {
	_, err := os.Lstat(target)
	ours := err != nil || u.implied[target]
	delete(u.implied, target)
	if err := u.owner.MkdirAll(target); err != nil || !ours {
		return err
	}
	return os.NewSyscallError("chmod "+target, syscall.Chmod(target, mode))
}

func (u *unpacker) writeFile(target string, mode uint32, modified time.Time, content io.Reader) error {
	f, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	// Hiding the file's ReadFrom makes the copy use the buffer.
	_, err = io.CopyBuffer(struct{ io.Writer }{f}, content, u.buffer)
	if _, ours := errors.AsType[*os.PathError](err); !ours {
		err = unreadable(err)
	}
	if err == nil { // the owner first, since changing it clears the set-ID bits
		err = errors.Join(f.Chown(int(u.owner.UID), int(u.owner.GID)), syscall.Fchmod(int(f.Fd()), mode))
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	return os.Chtimes(target, modified, modified)
}

func (u *unpacker) writeHardLink(target string, header *tar.Header) error {
	original, err := u.target(header.Linkname, false)
	switch {
	case err != nil || original == target:
		return err
	case original == "":
		return invalid("the archive's entry %q is a hard link to %q, which is not being copied", header.Name, header.Linkname)
	case u.links[original]:
		u.links[target], u.parent = true, ""
	}
	return replace(target, func() error { return os.Link(original, target) })
}

// replace creates target in place of any file or link, never through it.
func replace(target string, create func() error) error {
	err := create()
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := syscall.Unlink(target); err != nil {
		return &fs.PathError{Op: "replace", Path: target, Err: err}
	}
	return create()
}
