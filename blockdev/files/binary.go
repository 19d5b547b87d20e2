package files

import (
	"bytes"
	"compress/zlib"
	"context"
	"crypto/sha1" //nolint:gosec // It is how git names a file's content.
	"encoding/ascii85"
	"fmt"
	"io"
	"slices"
	"strings"
)

// maxBinary is the largest file that a patch carries, or replaces.
const maxBinary = 64 << 20

// binaryPatch spells the new content whole, as `git diff --binary` may.
func binaryPatch(ctx context.Context, p pair, labels [2]string) (string, error) {
	if slices.ContainsFunc(p[:], func(f *File) bool { return f != nil && f.Size > maxBinary }) {
		// Without a line for the index, git would take the next file's header for this one's.
		return fmt.Sprintf("index 0000000..0000000\nBinary files %s and %s differ\n", labels[0], labels[1]), nil
	}
	var packed bytes.Buffer
	packer := zlib.NewWriter(&packed)
	before, _, err := blobID(ctx, p[0], io.Discard)
	if err != nil {
		return "", err
	}
	after, size, err := blobID(ctx, p[1], packer)
	if err != nil {
		return "", err
	}
	packer.Close()
	var out strings.Builder
	fmt.Fprintf(&out, "index %x..%x\nGIT binary patch\nliteral %d\n", before, after, size)
	for line := range slices.Chunk(packed.Bytes(), len(lineLengths)) {
		out.WriteByte(lineLengths[len(line)-1])
		for group := range slices.Chunk(line, 4) {
			var word [4]byte
			digits := [5]byte{'!', '!', '!', '!', '!'}
			if copy(word[:], group); word != [4]byte{} { // which ascii85 would shorten
				ascii85.Encode(digits[:], word[:])
			}
			for _, digit := range digits {
				out.WriteByte(base85[digit-'!'])
			}
		}
		out.WriteByte('\n')
	}
	return out.String() + "\n", nil
}

const (
	lineLengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	base85      = "0123456789" + lineLengths + "!#$%&()*+-;<=>?@^_`{|}~"
)

// blobID copies a file's content to w, and returns git's name for it: zero if git would have no file.
func blobID(ctx context.Context, f *File, w io.Writer) (id []byte, size int64, err error) {
	if gitMode(f) == "" {
		return make([]byte, sha1.Size), 0, nil
	}
	content := io.NewSectionReader(strings.NewReader(f.Target), 0, int64(len(f.Target)))
	if f.Type == Regular {
		if content, err = f.Read(ctx); err != nil {
			return nil, 0, err
		}
	}
	sum := sha1.New() //nolint:gosec // See the import.
	fmt.Fprintf(sum, "blob %d\x00", content.Size())
	size, err = io.CopyBuffer(io.MultiWriter(sum, w), content, make([]byte, min(content.Size()+1, step)))
	return sum.Sum(nil), size, at(f.Path, err)
}
