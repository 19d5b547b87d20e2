package cold

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"aenv/blockdev/image"
	"aenv/repo/location"
)

// importImage makes a repository whose one image is the base, filled up with
// files that neither compress nor repeat. It returns the bytes of all its files.
func (b *bench) importImage(ctx context.Context, where string) (int64, error) {
	base, ok := strings.CutPrefix(b.Base, "tar:")
	if !ok {
		return 0, fmt.Errorf("this benchmark needs a base of the form tar:FILE, not %q", b.Base)
	}
	path := filepath.Join(b.dir, "image.tar")
	defer os.Remove(path)
	total, err := writeImage(ctx, path, base, b.ImageMiB<<20)
	if err != nil {
		return 0, err
	}
	r, err := location.Init(ctx, where)
	if err != nil {
		return 0, err
	}
	_, err = image.Import(ctx, r, "tar:"+path, template, image.Options{})
	return total, err
}

func writeImage(ctx context.Context, path, base string, size int64) (int64, error) {
	f, err := os.Create(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	buffered := bufio.NewWriterSize(f, 1<<20)
	w := tar.NewWriter(buffered)
	total, err := copyEntries(w, base)
	if err != nil {
		return 0, fmt.Errorf("read %s as an uncompressed tar: %w", base, err)
	}
	content := rand.NewChaCha8([32]byte{})
	for n := 0; total < size && ctx.Err() == nil; n++ {
		header := &tar.Header{Name: fmt.Sprintf("srv/data/%d/%d", n/100, n), Mode: 0o644, Size: min(1<<(12+n%11), size-total)}
		if err := w.WriteHeader(header); err != nil {
			return 0, err
		}
		if _, err := io.CopyN(w, content, header.Size); err != nil {
			return 0, err
		}
		total += header.Size
	}
	return total, errors.Join(ctx.Err(), w.Close(), buffered.Flush(), f.Close())
}

func copyEntries(w *tar.Writer, path string) (total int64, err error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	r := tar.NewReader(bufio.NewReader(f))
	for {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return total, nil
		} else if err != nil {
			return 0, err
		}
		if err := w.WriteHeader(header); err != nil {
			return 0, err
		}
		n, err := io.Copy(w, r)
		if total += n; err != nil {
			return 0, err
		}
	}
}
