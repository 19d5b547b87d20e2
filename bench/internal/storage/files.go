package storage

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path"
)

// file is a tar entry whose bytes stay in the root file system's archive.
type file struct {
	header  *tar.Header
	archive io.ReaderAt
	offset  int64
	cipher  *[256]byte // if set, what each byte value is replaced by
}

// readFiles lists an archive, without the devices that only root could unpack.
func readFiles(archive *os.File) (files []file, err error) {
	for r := tar.NewReader(archive); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			if totalSize(files) == 0 {
				return nil, errors.New("it holds no data")
			}
			return files, nil
		} else if err != nil {
			return nil, err
		}
		offset, err := archive.Seek(0, io.SeekCurrent)
		if err != nil {
			return nil, err
		}
		switch h.Typeflag {
		case tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeLink:
			h.Format = tar.FormatUnknown // so that a longer name fits
			files = append(files, file{header: h, archive: archive, offset: offset})
		}
	}
}

func totalSize(files []file) (total int64) {
	for _, f := range files {
		total += f.header.Size
	}
	return total
}

// variant copies files under dir, with the non-zero byte values permuted by seed.
// The copies share no data with other variants, and compress about as well.
func variant(files []file, dir string, seed uint64) []file {
	var cipher [256]byte
	for from, to := range rand.New(rand.NewPCG(seed, 0)).Perm(255) {
		cipher[from+1] = byte(to + 1)
	}
	copies := make([]file, len(files))
	for i, f := range files {
		h := *f.header
		if h.Name = path.Join(dir, h.Name); h.Typeflag == tar.TypeLink {
			h.Linkname = path.Join(dir, h.Linkname)
		}
		copies[i] = file{&h, f.archive, f.offset, &cipher}
	}
	return copies
}

// ReadAt reads the file's bytes.
func (f file) ReadAt(p []byte, off int64) (int, error) {
	n, err := f.archive.ReadAt(p, f.offset+off)
	if f.cipher != nil {
		for i, b := range p[:n] {
			p[i] = f.cipher[b]
		}
	}
	return n, err
}

func (f file) open() io.Reader { return io.NewSectionReader(f, 0, f.header.Size) }

// writeTar writes n lists of files as one archive, to a new file and to tee.
func writeTar(name string, tee io.Writer, n int, list func(i int) []file) error {
	out, err := os.Create(name)
	if err != nil {
		return err
	}
	defer out.Close()
	buffered := bufio.NewWriterSize(io.MultiWriter(out, tee), 1<<20)
	w, buffer := tar.NewWriter(buffered), make([]byte, 64<<10)
	for i := range n {
		for _, f := range list(i) {
			if err := w.WriteHeader(f.header); err != nil {
				return err
			}
			if _, err := io.CopyBuffer(w, f.open(), buffer); err != nil {
				return err
			}
		}
	}
	return errors.Join(w.Close(), buffered.Flush(), out.Close())
}
