package tree

import (
	"archive/tar"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// ErrExists is the error of a file that is in the way, and may not be replaced.
var ErrExists = errors.New("exists already")

// Unpack makes destination the top of a stream's tree. The stream is not
// trusted: it changes nothing outside destination, whatever its names and
// links say, and makes no device and nothing setuid. A directory is merged into
// one that exists, which keeps its mode. A file appears only once it is whole.
func Unpack(r io.Reader, progress io.Writer, destination string, replace bool) (Totals, error) {
	u := &unpacker{archive: tar.NewReader(r), progress: progress, replace: replace}
	top, err := u.archive.Next()
	if err != nil {
		return Totals{}, fmt.Errorf("reading the archive: %w", err)
	}
	destination = filepath.Clean(destination)
	if info, err := os.Stat(destination); err != nil || !info.IsDir() || top.Typeflag != tar.TypeDir {
		if err := u.first(top, destination); err != nil {
			return u.totals, err
		}
	}
	if top.Typeflag != tar.TypeDir {
		if _, err := u.archive.Next(); !errors.Is(err, io.EOF) {
			return u.totals, cmp.Or(err, errors.New("the archive holds more than the one file"))
		}
		return u.totals, nil
	}
	if u.root, err = os.OpenRoot(destination); err != nil {
		return u.totals, err
	}
	defer u.root.Close()
	u.top = path.Clean(top.Name)
	err = u.rest()
	for _, dir := range slices.Backward(u.made) {
		err = cmp.Or(err, u.root.Chtimes(dir.name, time.Time{}, dir.modified), u.root.Chmod(dir.name, dir.mode))
	}
	return u.totals, err
}

type unpacker struct {
	archive  *tar.Reader
	progress io.Writer
	replace  bool

	root   *os.Root
	top    string      // the first entry's name
	made   []directory // they stay writable until the end
	totals Totals
}

type directory struct {
	name     string
	mode     fs.FileMode
	modified time.Time
}

// first makes the top itself. It is the only entry that sees destination's parent.
func (u *unpacker) first(h *tar.Header, destination string) (err error) {
	if h.Typeflag != tar.TypeReg && h.Typeflag != tar.TypeDir && h.Typeflag != tar.TypeSymlink {
		return errors.New("it is not a file, a directory or a symbolic link")
	}
	if u.root, err = os.OpenRoot(filepath.Dir(destination)); err != nil {
		return err
	}
	defer u.root.Close()
	err = u.add(h, filepath.Base(destination))
	for i := range u.made {
		u.made[i].name = "."
	}
	return err
}

func (u *unpacker) rest() error {
	for {
		h, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading the archive: %w", err)
		}
		name, err := u.below(h.Name)
		if err == nil {
			err = u.add(h, name)
		}
		if err != nil {
			return err
		}
	}
}

// below returns an entry's name as seen from the top.
func (u *unpacker) below(name string) (string, error) {
	rest, ok := path.Clean(name), true
	if u.top != "." {
		rest, ok = strings.CutPrefix(rest, strings.TrimSuffix(u.top, "/")+"/")
	}
	if !ok || rest == "." || !filepath.IsLocal(rest) {
		return "", fmt.Errorf("the archive's %q lies outside the directory", name)
	}
	return rest, nil
}

func (u *unpacker) add(h *tar.Header, name string) error {
	if !slices.Contains([]byte{tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeLink}, h.Typeflag) {
		u.totals.Skipped = append(u.totals.Skipped, h.Name)
		return nil
	}
	shown := filepath.Join(u.root.Name(), name)
	old, err := u.root.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	case old.IsDir() && h.Typeflag == tar.TypeDir:
		return nil
	case old.IsDir():
		return fmt.Errorf("%s is a directory, which a file does not replace", shown)
	case !u.replace:
		return fmt.Errorf("%s %w", shown, ErrExists)
	case h.Typeflag == tar.TypeDir:
		if err := u.root.Remove(name); err != nil {
			return err
		}
	}
	if h.Typeflag == tar.TypeDir {
		if err = u.root.Mkdir(name, 0o700); err == nil {
			u.made = append(u.made, directory{name, permissions(h), h.ModTime})
		}
		return err
	}

	temporary := path.Join(path.Dir(name), ".aenv-"+rand.Text())
	defer func() { _ = u.root.Remove(temporary) }() // renaming one hard link onto another leaves both
	if err := u.create(h, temporary); err != nil {
		return fmt.Errorf("%s: %w", shown, err)
	}
	u.totals.Files++
	return u.root.Rename(temporary, name)
}

func (u *unpacker) create(h *tar.Header, name string) error {
	switch h.Typeflag {
	case tar.TypeSymlink:
		return u.root.Symlink(h.Linkname, name)
	case tar.TypeLink:
		target, err := u.below(h.Linkname)
		if err != nil {
			return err
		}
		return u.root.Link(target, name)
	}
	f, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	n, err := io.Copy(io.MultiWriter(f, u.progress), u.archive)
	u.totals.Bytes += n
	return cmp.Or(err, f.Chmod(permissions(h)), f.Close(), u.root.Chtimes(name, time.Time{}, h.ModTime))
}

func permissions(h *tar.Header) fs.FileMode { return fs.FileMode(h.Mode).Perm() }
