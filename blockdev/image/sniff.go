package image

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"aenv/blockdev/image/internal/tree"
)

type format string

const (
	formatUnknown format = ""
	formatTar     format = "tar"
	formatGzip    format = "gzip"
	formatZstd    format = "zstd"
	formatXz      format = "xz"
	formatBzip2   format = "bzip2"
	formatQcow2   format = "qcow2"

	sniffBytes    = 512
	readBuffer    = 256 << 10
	maxZstdWindow = 512 << 20
)

// sniff tells a format by its first sniffBytes.
func sniff(head []byte) format {
	has := func(at int, magic string) bool { return len(head) > at && bytes.HasPrefix(head[at:], []byte(magic)) }
	switch {
	case isTarHeader(head): // first, as a file's name can spell any magic
		return formatTar
	case has(0, "\x1f\x8b\x08"):
		return formatGzip
	case has(0, "\x28\xb5\x2f\xfd"), has(1, "\x2a\x4d\x18") && head[0]>>4 == 5: // or a skippable frame
		return formatZstd
	case has(0, "\xfd7zXZ\x00"):
		return formatXz
	case has(0, "BZh") && has(4, "1AY&SY"):
		return formatBzip2
	case has(0, "QFI\xfb"):
		return formatQcow2
	}
	return formatUnknown
}

// isTarHeader checks the header's checksum, which counts its own field as spaces.
func isTarHeader(head []byte) bool {
	if len(head) < sniffBytes {
		return false
	}
	const from, to = 148, 156
	sum := uint64(to-from) * ' '
	for i, b := range head[:sniffBytes] {
		if i < from || i >= to {
			sum += uint64(b)
		}
	}
	want, err := strconv.ParseUint(strings.Trim(string(head[from:to]), " \x00"), 8, 32)
	return err == nil && sum == want
}

// decompress returns the plain bytes of a stream, whatever it is labelled as.
func decompress(r io.Reader) (io.ReadCloser, error) {
	in := bufio.NewReaderSize(r, readBuffer)
	head, err := in.Peek(sniffBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	d := &decompressor{format: sniff(head), in: in}
	switch d.format {
	case formatGzip:
		var z *gzip.Reader
		z, err = gzip.NewReader(in)
		d.r = gzipMembers{z, in}
	case formatZstd:
		d.r, err = zstd.NewReader(in, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	case formatXz:
		d.r, err = xz.NewReader(in)
	case formatBzip2:
		d.r, err = bzip2.NewReader(in), nil
	default:
		return io.NopCloser(in), nil
	}
	return d, d.explain(err)
}

// gzipMembers ends at a zero where another member could begin.
type gzipMembers struct {
	z  *gzip.Reader
	in *bufio.Reader
}

var errPadding = errors.New("other data follows the zeros after its end")

func (g gzipMembers) Read(p []byte) (int, error) {
	g.z.Multistream(false)
	n, err := g.z.Read(p)
	if !errors.Is(err, io.EOF) {
		return n, err
	} else if next, _ := g.in.Peek(1); len(next) == 1 && next[0] == 0 {
		return n, errPadding
	}
	return n, g.z.Reset(g.in)
}

// decompressor names its format in errors. It takes zeros after the end for padding,
// which tape-sized blocks and bsdtar's pipes add.
type decompressor struct {
	format format
	in     *bufio.Reader
	r      io.Reader
	end    error // which every later Read repeats
}

func (d *decompressor) Read(p []byte) (int, error) {
	if d.end != nil {
		return 0, d.end
	}
	n, err := d.r.Read(p)
	noNext := errors.Is(err, errPadding) || errors.Is(err, zstd.ErrMagicMismatch) || errors.Is(err, bzip2.StructuralError("bad magic value in continuation file"))
	if d.end = d.explain(err); errors.Is(err, io.EOF) || noNext && onlyZeros(d.in) {
		d.end = io.EOF
	}
	return n, d.end
}

// onlyZeros reads to the end, or to the limit of padding.
func onlyZeros(in *bufio.Reader) bool {
	for range tree.MaxPadding + 1 {
		if b, err := in.ReadByte(); err != nil || b != 0 {
			return errors.Is(err, io.EOF)
		}
	}
	return false
}

func (d *decompressor) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("decompress %s: %w", d.format, err)
}

func (d *decompressor) Close() error {
	if z, ok := d.r.(*zstd.Decoder); ok {
		z.Close()
	}
	return nil
}
