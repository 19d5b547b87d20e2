package files

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/rogpeppe/go-internal/diff"
)

// maxText is the largest file whose lines a patch shows.
const maxText = 4 << 20

// Patch spells a change as `git apply` takes it, with paths relative to the directory
// that was compared. It is valid UTF-8, and empty for what git does not track: .git,
// directories, devices, owners. A file that is no UTF-8 text, or a long one, comes whole, in git's
// binary form. Of one above 64 MiB it says only that it differs.
func (c Change) Patch(ctx context.Context) (string, error) {
	name := strings.TrimPrefix(strings.TrimPrefix(c.Path, c.base), "/")
	before, after := gitMode(c.Old), gitMode(c.New)
	switch {
	case before == after && (before == "" || c.Kind == Attributes), strings.Contains(strings.ToLower("/"+name+"/"), "/.git/"):
		return "", nil
	case c.Kind == Attributes:
		header, _ := patchHeader(name, pair{c.Old, c.New})
		return header, nil
	case before != "" && after != "" && c.Old.Type != c.New.Type:
		gone, err := patch(ctx, name, pair{c.Old, nil})
		if err != nil {
			return "", err
		}
		made, err := patch(ctx, name, pair{nil, c.New})
		return gone + made, err
	}
	return patch(ctx, name, pair{c.Old, c.New})
}

func gitMode(f *File) string {
	switch {
	case f != nil && f.Type == Symlink:
		return "120000"
	case f == nil || f.Type != Regular:
		return ""
	case f.Mode&0o100 != 0:
		return "100755"
	}
	return "100644"
}

func patchHeader(name string, p pair) (header string, labels [2]string) {
	var out strings.Builder
	labels = [2]string{quote("a/" + name), quote("b/" + name)}
	fmt.Fprintf(&out, "diff --git %s %s\n", labels[0], labels[1])
	switch before, after := gitMode(p[0]), gitMode(p[1]); {
	case before == "":
		labels[0] = "/dev/null"
		fmt.Fprintf(&out, "new file mode %s\n", after)
	case after == "":
		labels[1] = "/dev/null"
		fmt.Fprintf(&out, "deleted file mode %s\n", before)
	case before != after:
		fmt.Fprintf(&out, "old mode %s\nnew mode %s\n", before, after)
	}
	return out.String(), labels
}

func patch(ctx context.Context, name string, p pair) (string, error) {
	header, labels := patchHeader(name, p)
	var texts [2][]byte
	for side, f := range p {
		var isText bool
		var err error
		if texts[side], isText, err = text(ctx, f); err != nil {
			return "", err
		} else if !isText {
			body, err := binaryPatch(ctx, p, labels)
			return header + body, err
		}
	}
	_, hunks, _ := bytes.Cut(diff.Diff(labels[0], texts[0], labels[1], texts[1]), []byte("\n")) // less its own first line
	return header + string(hunks), nil
}

func text(ctx context.Context, f *File) (data []byte, isText bool, err error) {
	switch {
	case gitMode(f) == "":
	case f.Type == Symlink:
		data = []byte(f.Target)
	case f.Size > maxText:
		return nil, false, nil
	default:
		r, err := f.Read(ctx)
		if err != nil {
			return nil, false, err
		}
		data = make([]byte, f.Size)
		if _, err := io.ReadFull(r, data); err != nil {
			return nil, false, at(f.Path, err)
		}
	}
	return data, utf8.Valid(data) && !bytes.Contains(data, []byte{0}), nil
}

// quote keeps a name from passing for other lines of a patch.
func quote(name string) string {
	odd := func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII || r == '"' || r == '\\' }
	if !strings.ContainsFunc(name, odd) {
		return name
	}
	quoted := []byte{'"'}
	for _, b := range []byte(name) {
		if b != ' ' && odd(rune(b)) {
			quoted = fmt.Appendf(quoted, `\%03o`, b)
		} else {
			quoted = append(quoted, b)
		}
	}
	return string(quoted) + `"`
}
