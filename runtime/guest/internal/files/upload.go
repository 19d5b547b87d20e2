package files

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"aenv/runtime/guest/internal/caller"
)

// upload is one POST /files.
type upload struct {
	*caller.Caller
	metadata map[string]string
	buffer   *bufio.Writer
	written  []written
}

type written struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// Upload serves POST /files in constant memory. Files are written in place, so
// a failure may leave one cut short.
func Upload(w http.ResponseWriter, r *http.Request) {
	u := upload{written: []written{}}
	err := u.receive(r)
	// A client that is still sending would see a reset instead of the answer.
	_, _ = io.Copy(io.Discard, r.Body)
	if err != nil {
		writeError(w, err)
		return
	}
	writeJSON(w, http.StatusOK, u.written)
}

func (u *upload) receive(r *http.Request) (err error) {
	if u.Caller, err = caller.Identify(r.Context()); err != nil {
		return err
	}
	if u.metadata, err = parseMetadata(r.Header); err != nil {
		return err
	}
	body, err := decode(r)
	if err != nil {
		return err
	}
	size := int64(128 << 10)
	if r.ContentLength >= 0 {
		size = min(size, max(r.ContentLength, 4096))
	}
	u.buffer = bufio.NewWriterSize(nil, int(size))
	path := r.URL.Query().Get("path")
	switch kind, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); {
	case kind == "multipart/form-data":
		return u.receiveParts(multipart.NewReader(body, params["boundary"]), path)
	case kind != "application/octet-stream":
		return invalid("Content-Type %q is neither multipart/form-data nor application/octet-stream", r.Header.Get("Content-Type"))
	case path == "":
		return invalid("a raw upload needs the path query parameter")
	default:
		return u.store(u.Resolve(path), body)
	}
}

func decode(r *http.Request) (io.Reader, error) {
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
		return r.Body, nil
	case "gzip":
		body, err := gzip.NewReader(r.Body)
		if err != nil {
			return nil, invalid("read the gzip body: %w", err)
		}
		return body, nil
	default:
		return nil, invalid("Content-Encoding %q is not supported; use gzip", encoding)
	}
}

// formEscapes undoes what HTML forms, and so the SDKs, do to a file's name. They leave
// a % as it is, so a name that really holds one of these needs the path parameter.
var formEscapes = strings.NewReplacer("%22", `"`, "%0A", "\n", "%0D", "\r", "%09", "\t")

func (u *upload) receiveParts(parts *multipart.Reader, path string) error {
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a wrapped EOF is a body cut short
			return nil
		}
		if err != nil {
			return invalid("read the multipart body: %w", err)
		}
		// Part.FileName would strip the directories.
		_, params, err := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		target := cmp.Or(path, formEscapes.Replace(params["filename"]))
		switch {
		case err != nil:
			err = invalid("read a part's Content-Disposition: %w", err)
		case params["name"] != "file":
		case target == "":
			err = invalid("a part has no filename, and there is no path query parameter")
		case path != "" && len(u.written) > 0:
			err = invalid("several files cannot go to the one path '%s'", path)
		default:
			err = u.store(u.Resolve(target), part)
		}
		if err != nil {
			return err
		}
	}
}

func (u *upload) store(path string, content io.Reader) error {
	if info, err := os.Stat(path); err == nil {
		if err := requireRegular(path, info); err != nil {
			return err
		}
	} else if err := u.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	if err := errors.Join(u.fill(f, content), f.Close()); err != nil {
		return err
	}
	u.written = append(u.written, written{Name: filepath.Base(path), Type: "file", Path: path, Metadata: u.metadata})
	return nil
}

func (u *upload) fill(f *os.File, content io.Reader) error {
	if err := f.Chown(int(u.UID), int(u.GID)); err != nil {
		return err
	}
	if err := replaceMetadata(f.Name(), u.metadata); err != nil {
		return err
	}
	// Hiding the file's ReadFrom makes the buffer gather a part's small reads.
	u.buffer.Reset(struct{ io.Writer }{f})
	if _, err := u.buffer.ReadFrom(content); err != nil {
		if _, ours := errors.AsType[*os.PathError](err); !ours {
			return invalid("read the content of %s: %w", f.Name(), err)
		}
		return err
	}
	return u.buffer.Flush()
}
