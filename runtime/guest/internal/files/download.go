package files

import (
	"cmp"
	"io"
	"io/fs"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"aenv/runtime/guest/internal/caller"
)

// Download serves GET /files, with ranges and never compressed.
func Download(w http.ResponseWriter, r *http.Request) {
	if err := download(w, r); err != nil {
		writeError(w, err)
	}
}

func download(w http.ResponseWriter, r *http.Request) error {
	c, err := caller.Identify(r.Context())
	if err != nil {
		return err
	}
	path := c.Resolve(r.URL.Query().Get("path"))
	info, err := os.Stat(path)
	if err != nil {
		return missing(err)
	}
	if err := requireRegular(path, info); err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	w.Header().Set("Content-Type", cmp.Or(mime.TypeByExtension(filepath.Ext(path)), "application/octet-stream"))
	w.Header().Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": info.Name()}))
	if !generated(path) {
		http.ServeContent(w, r, "", info.ModTime(), f)
		return nil
	}
	if n, err := io.Copy(w, f); err != nil {
		if n == 0 {
			return err
		}
		panic(http.ErrAbortHandler) // so that the part does not pass for the whole
	}
	return nil
}

// generated tells the files of /proc and /sys, whose sizes mean nothing, by
// their file system having no blocks.
func generated(path string) bool {
	var st syscall.Statfs_t
	return syscall.Statfs(path, &st) == nil && st.Blocks == 0
}

// requireRegular keeps a request from waiting for ever on a pipe or a device.
func requireRegular(path string, info fs.FileInfo) error {
	if info.IsDir() {
		return invalid("path '%s' is a directory", path)
	}
	if !info.Mode().IsRegular() {
		return invalid("path '%s' is not a regular file", path)
	}
	return nil
}
