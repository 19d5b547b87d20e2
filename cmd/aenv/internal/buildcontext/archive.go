package buildcontext

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// readArchive tells the compression by the content, as Docker does.
func readArchive(local string, read func(*tar.Reader) error) error {
	f, err := os.Open(local)
	if err != nil {
		return err
	}
	defer f.Close()
	buffered := bufio.NewReader(f)
	var plain io.Reader = buffered
	switch magic, _ := buffered.Peek(6); {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		plain, err = gzip.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("BZh")):
		plain = bzip2.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		plain, err = xz.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		plain, err = zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1)) // which starts nothing to close
	}
	if err != nil {
		return err
	}
	return read(tar.NewReader(plain))
}

func isArchive(local string) bool {
	return readArchive(local, func(archive *tar.Reader) error {
		_, err := archive.Next()
		return err
	}) == nil
}

// repack gives each file, directory and link of a local tar to begin, which says where its bytes go.
func repack(local string, begin func(tar.Header) (io.Writer, error)) error {
	err := readArchive(local, func(archive *tar.Reader) error {
		for {
			old, err := archive.Next()
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			h := tar.Header{Typeflag: old.Typeflag, Name: inside(old.Name), Linkname: old.Linkname, Mode: old.Mode & 0o7777, ModTime: old.ModTime}
			switch h.Typeflag {
			case tar.TypeReg, tar.TypeGNUSparse:
				h.Typeflag, h.Size = tar.TypeReg, old.Size
			case tar.TypeLink:
				h.Linkname = inside(h.Linkname)
			case tar.TypeDir, tar.TypeSymlink:
			default:
				continue
			}
			if h.Name == wholeTar {
				continue
			}
			body, err := begin(h)
			if err == nil {
				_, err = io.Copy(body, archive)
			}
			if err != nil {
				return err
			}
		}
	})
	if err != nil {
		return fmt.Errorf("%s: %w", local, err)
	}
	return nil
}
