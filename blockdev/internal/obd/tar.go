package obd

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
)

func isTar(head []byte) bool { return len(head) >= 512 && string(head[257:262]) == "ustar" }

// untar returns the first member of a tar, whose headers must lie within head.
func untar(blob Blob, head []byte) (Blob, error) {
	rest := bytes.NewReader(head)
	h, err := tar.NewReader(rest).Next()
	if err != nil {
		return Blob{}, fmt.Errorf("%w: tar wrapper: %w", errFormat, err)
	}
	start := int64(len(head) - rest.Len())
	switch {
	case h.Typeflag != tar.TypeReg:
		return Blob{}, fmt.Errorf("%w: it is a tar that starts with %.100q, which is no regular file", errFormat, h.Name)
	case h.Size > blob.Size-start:
		return Blob{}, fmt.Errorf("%w: the tar is truncated: it holds %d of the %d bytes of %.100q", errFormat, blob.Size-start, h.Size, h.Name)
	}
	return Blob{Size: h.Size, Read: func(ctx context.Context, p []byte, off int64) error { return blob.Read(ctx, p, start+off) }}, nil
}
