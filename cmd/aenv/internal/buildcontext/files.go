package buildcontext

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"

	"aenv/cmd/aenv/internal/tree"
)

// wholeTar is the source that stands for everything in a tar.
const wholeTar = "."

// Files is what one COPY step sends. It is read from disk each time that it is packed.
type Files struct {
	// Source is what to copy out of the tar.
	Source string

	entries map[string]entry
	archive string // a local tar that takes the place of entries
	chmod   func(fs.FileMode) fs.FileMode
}

type entry struct {
	header      *tar.Header
	local, text string
}

func (e entry) isDir() bool { return e.header != nil && e.header.Typeflag == tar.TypeDir }

// Sum identifies a tar by its names, modes and contents, but not by its times.
type Sum struct {
	Hash string
	Size int64
}

// Sum reads all the files.
func (f *Files) Sum() (Sum, error) {
	var size counter
	hash, err := f.write(&size, "")
	return Sum{hash, int64(size)}, err
}

// Pack writes the tar. If the files have changed since sum, it fails short of
// the end, so that nothing is stored under the wrong hash.
func (f *Files) Pack(w io.Writer, sum Sum) error {
	_, err := f.write(w, sum.Hash)
	return err
}

func (f *Files) write(w io.Writer, want string) (string, error) {
	archive, digest := tar.NewWriter(w), sha256.New()
	begin := func(h tar.Header) (io.Writer, error) {
		if f.chmod != nil && h.Typeflag != tar.TypeSymlink {
			h.Mode = tree.Mode(f.chmod(h.FileInfo().Mode()))
		}
		fmt.Fprintf(digest, "%c %q %q %o %d\n", h.Typeflag, h.Name, h.Linkname, h.Mode, h.Size)
		return io.MultiWriter(archive, digest), archive.WriteHeader(&h)
	}
	if f.archive != "" {
		if err := repack(f.archive, begin); err != nil {
			return "", err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(f.entries)) {
		e := f.entries[name]
		body, err := begin(*e.header)
		if err == nil && e.header.Typeflag == tar.TypeReg {
			if e.local != "" {
				err = tree.CopyFile(body, e.local, e.header.Size)
			} else {
				_, err = io.WriteString(body, e.text)
			}
		}
		if err != nil {
			return "", err
		}
	}
	hash := hex.EncodeToString(digest.Sum(nil))
	if want != "" && hash != want {
		return "", errors.New("the files changed while they were read")
	}
	return hash, archive.Close()
}

type counter int64

func (c *counter) Write(b []byte) (int, error) {
	*c += counter(len(b))
	return len(b), nil
}
