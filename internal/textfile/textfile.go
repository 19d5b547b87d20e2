// Package textfile reads text as the editors of any system save it.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxBytes = 1 << 20

// Read returns the text of a file. See Decode.
func Read(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := Decode(f)
	if err != nil && !errors.As(err, new(*os.PathError)) {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return text, err
}

// Decode reads up to 1 MiB of UTF-8, or of UTF-16 with a byte-order mark. The
// result is UTF-8 without a mark, and its lines end with LF.
func Decode(r io.Reader) (string, error) {
	raw, err := io.ReadAll(io.LimitReader(r, maxBytes+1))
	if err != nil {
		return "", err
	}
	if len(raw) > maxBytes {
		return "", errors.New("it is longer than 1 MiB")
	}
	if raw, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), raw); err != nil {
		return "", err
	}
	text := strings.ReplaceAll(string(raw), "\r\n", "\n")
	if !bytes.ContainsRune(raw, '\n') {
		text = strings.ReplaceAll(text, "\r", "\n")
	}
	for i, line := range strings.Split(text, "\n") {
		comment := strings.HasPrefix(strings.TrimSpace(line), "#")
		if strings.ContainsRune(line, 0) || !comment && !utf8.ValidString(line) {
			return "", fmt.Errorf("line %d is not UTF-8 text; save the file as UTF-8", i+1)
		}
	}
	return strings.ToValidUTF8(text, "?"), nil
}
