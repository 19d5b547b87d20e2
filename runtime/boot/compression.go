package boot

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz" // has the x86 filter that kernels use
	"github.com/pierrec/lz4/v4"
)

// maxFileSize bounds a kernel, a module or the guest daemon, compressed or not.
const maxFileSize = 1 << 30

var errTooLarge = errors.New("larger than 1 GiB")

var (
	elfMagic  = []byte("\x7fELF")
	gzipMagic = []byte("\x1f\x8b")
	lz4Magic  = []byte("\x02\x21\x4c\x18") // the legacy frame
	xzMagic   = []byte("\xfd7zXZ\x00")
	zstdMagic = []byte("\x28\xb5\x2f\xfd")
)

// readFile reads a regular file of bounded size.
func readFile(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() > maxFileSize:
		return nil, fmt.Errorf("%s is %w", path, errTooLarge)
	}
	return os.ReadFile(path)
}

// decompress returns the ELF file in data, which may already be plain.
func decompress(data []byte) ([]byte, error) {
	if bytes.HasPrefix(data, elfMagic) {
		return data, nil
	}
	r, err := decompressor(data)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	plain, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if len(plain) > maxFileSize {
		return nil, errTooLarge
	}
	return plain, err
}

func decompressor(data []byte) (io.ReadCloser, error) {
	in := bytes.NewReader(data)
	switch {
	case bytes.HasPrefix(data, gzipMagic):
		return gzip.NewReader(in)
	case bytes.HasPrefix(data, lz4Magic):
		return io.NopCloser(lz4.NewReader(in)), nil
	case bytes.HasPrefix(data, xzMagic):
		r, err := xz.NewReader(in, 256<<20)
		return io.NopCloser(r), err
	case bytes.HasPrefix(data, zstdMagic):
		r, err := zstd.NewReader(in)
		if err != nil {
			return nil, err
		}
		return r.IOReadCloser(), nil
	}
	return nil, errors.New("not compressed with zstd, xz, gzip or lz4")
}
