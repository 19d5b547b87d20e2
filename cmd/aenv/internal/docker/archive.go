package docker

import (
	"archive/tar"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"path"
	"strings"

	"github.com/moby/moby/api/types/container"

	"aenv/runtime/guest"
)

// stat describes the request's path, or what a link there leads to.
func (c call) stat(b *box) (guest.Entry, error) {
	asked := c.query("path")
	if asked == "" {
		return guest.Entry{}, invalid("path is required")
	}
	entry, err := b.daemon.Stat(c.r.Context(), "root", path.Join("/", asked))
	if errors.Is(err, guest.ErrNotFound) {
		err = refuse(http.StatusNotFound, "Could not find the file %s in container %s", asked, b.now().Name)
	} else if err == nil && !entry.Mode.IsDir() && (strings.HasSuffix(asked, "/") || c.r.Method == http.MethodPut) {
		err = invalid("%s is not a directory", asked)
	}
	return entry, err
}

func (c call) putArchive(b *box) error {
	return b.withFiles(func() error {
		dir, err := c.stat(b)
		if err != nil {
			return err
		}
		owner := "root"
		if c.flag("copyUIDGID") {
			owner = b.now().user()
		}
		return c.done(http.StatusOK, b.daemon.UploadTree(c.r.Context(), owner, dir.Path, c.r.Body))
	})
}

func (c call) getArchive(b *box) error {
	return b.withFiles(func() error {
		entry, err := c.stat(b)
		if err != nil {
			return err
		}
		name := strings.Replace(path.Base(c.query("path")), "/", ".", 1) // which is "." for a directory's contents alone
		stat, err := json.Marshal(container.PathStat{Name: name, Size: entry.Size, Mode: entry.Mode, Mtime: entry.Modified})
		if c.w.Header().Set("X-Docker-Container-Path-Stat", base64.StdEncoding.EncodeToString(stat)); err != nil || c.r.Method == http.MethodHead {
			return err
		}
		tree, err := b.daemon.DownloadTree(c.r.Context(), "root", entry.Path)
		if err != nil {
			return err
		}
		defer tree.Close()
		prefix := ""
		if entry.Mode.IsDir() {
			prefix = name + "/"
		}
		c.w.Header().Set("Content-Type", "application/x-tar")
		if prefixNames(prefix, tar.NewWriter(c.w), tar.NewReader(tree)) != nil {
			panic(http.ErrAbortHandler) // so that the part does not pass for the whole
		}
		return nil
	})
}

// prefixNames copies an archive, in which no name then leads above the prefix.
func prefixNames(prefix string, to *tar.Writer, from *tar.Reader) error {
	for {
		header, err := from.Next()
		if errors.Is(err, io.EOF) {
			return to.Close()
		} else if err != nil {
			return err
		}
		if header.Name, header.Format = prefix+path.Join("/", header.Name)[1:], tar.FormatUnknown; header.Typeflag == tar.TypeDir {
			header.Name = strings.TrimSuffix(header.Name, "/") + "/"
		}
		if err := to.WriteHeader(header); err != nil {
			return err
		} else if _, err := io.Copy(to, from); err != nil { //nolint:gosec // It is passed on, and the client decides how much it takes.
			return err
		}
	}
}
