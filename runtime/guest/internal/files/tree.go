package files

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"aenv/runtime/guest/internal/caller"
)

// UploadTree serves POST /aenv/tree, which unpacks a tar archive into a directory.
func UploadTree(w http.ResponseWriter, r *http.Request) {
	accept(w, r, func(c *caller.Caller) error {
		dir := c.Resolve(r.URL.Query().Get("path"))
		u := unpacker{owner: c, place: func(name string, isDir bool) (string, error) {
			if name == "." && !isDir {
				return "", invalid("an entry of the archive has no name")
			}
			return filepath.Join(dir, name), nil
		}}
		if err := u.unpack(r.Body); err != nil {
			return err
		}
		return c.MkdirAll(dir)
	})
}

// accept serves a call that has no result.
func accept(w http.ResponseWriter, r *http.Request, serve func(*caller.Caller) error) {
	c, err := caller.Identify(r.Context())
	if err == nil {
		err = serve(c)
	}
	// A client that is still sending would see a reset instead of the answer.
	_, _ = io.Copy(io.Discard, r.Body)
	if err != nil {
		writeError(w, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// DownloadTree serves GET /aenv/tree: a tar archive of a directory's contents, or of one file.
func DownloadTree(w http.ResponseWriter, r *http.Request) {
	root, name, err := treeRoot(r)
	if err != nil {
		writeError(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/x-tar")
	out := bufio.NewWriterSize(w, 128<<10)
	archive, buffer := tar.NewWriter(out), make([]byte, 128<<10)
	err = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil {
			err = pack(archive, path, filepath.Join(name, strings.TrimPrefix(path, root)), entry, buffer)
		}
		if vanished(err) {
			return nil
		}
		return err
	})
	if err != nil || archive.Close() != nil || out.Flush() != nil {
		panic(http.ErrAbortHandler) // so that the part does not pass for the whole
	}
}

// treeRoot returns the path to walk, and its name in the archive.
func treeRoot(r *http.Request) (root, name string, err error) {
	c, err := caller.Identify(r.Context())
	if err != nil {
		return "", "", err
	}
	path := c.Resolve(r.URL.Query().Get("path"))
	info, err := os.Stat(path)
	if err != nil {
		return "", "", missing(err)
	}
	if name = "."; !info.IsDir() {
		if err := requireRegular(path, info); err != nil {
			return "", "", err
		}
		name = filepath.Base(path)
	}
	root, err = filepath.EvalSymlinks(path)
	return root, name, err
}

// pack leaves out devices, pipes and sockets.
func pack(archive *tar.Writer, path, name string, entry fs.DirEntry, buffer []byte) error {
	info, err := entry.Info()
	if err != nil {
		return err
	}
	st := info.Sys().(*syscall.Stat_t)
	header := &tar.Header{Name: name, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: info.ModTime().Truncate(time.Second)}
	switch info.Mode().Type() {
	case 0:
		return packFile(archive, path, header, info.Size(), buffer)
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
	default:
		return nil
	}
	return archive.WriteHeader(header)
}

// maxGenerated is how much of a file of /proc or /sys is read to learn its size.
const maxGenerated = 4 << 20

// packFile sends a file that grows at the size that it had. One that shrinks fails.
func packFile(archive *tar.Writer, path string, header *tar.Header, size int64, buffer []byte) error {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	content := io.Reader(f)
	if (size == 0 || size == int64(os.Getpagesize())) && generated(path) {
		_ = f.SetReadDeadline(time.Now().Add(time.Second)) // some, such as /proc/kmsg, never end
		text, err := io.ReadAll(io.LimitReader(f, maxGenerated+1))
		if err != nil || len(text) > maxGenerated {
			return errors.Join(err, errors.New("a generated file has no end"))
		}
		content, size = strings.NewReader(string(text)), int64(len(text))
	}
	header.Typeflag, header.Size = tar.TypeReg, size
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err := io.CopyBuffer(archive, io.LimitReader(content, size), buffer); err != nil {
		return err
	}
	return archive.Flush()
}
