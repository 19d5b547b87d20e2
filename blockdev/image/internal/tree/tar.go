package tree

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"path"
	"slices"
	"strings"

	"aenv/repo"
)

// Putter stores chunks. A *repo.Writer is one.
type Putter interface {
	Put(data []byte) (*repo.Chunk, error)
}

// Ending says how strictly a tar must end.
type Ending int

const (
	// Marked requires the end-of-archive marker and only zeros after it. Nothing
	// else shows that a bare tar is whole.
	Marked Ending = iota
	// Verified accepts any ending, for a stream whose digest the caller checks.
	Verified
)

// MaxPadding is how many bytes may follow the end-of-archive marker.
const MaxPadding = 64 << 20

var zeros [repo.MaxChunk]byte

var tarTypes = map[byte]Type{
	tar.TypeReg: Regular, tar.TypeCont: Regular, tar.TypeGNUSparse: Regular,
	tar.TypeDir: Directory, 'D': Directory, // GNU incremental
	tar.TypeLink: HardLink, tar.TypeSymlink: Symlink,
	tar.TypeChar: CharDevice, tar.TypeBlock: BlockDevice, tar.TypeFifo: FIFO,
}

// ReadTar reads an uncompressed tar to the end of the stream, stores the
// contents of its files and returns its entries in order.
func ReadTar(ctx context.Context, r io.Reader, ending Ending, store Putter, budget *Budget) ([]Entry, error) {
	in := &tarStream{r: r}
	t := tarReader{tar: tar.NewReader(in), store: store, budget: budget, buf: make([]byte, repo.MaxChunk)}
	for {
		h, err := t.tar.Next()
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, io.EOF):
			if err := in.finish(ending, t.buf); err != nil {
				return nil, fmt.Errorf("%s: %w", t.position(), err)
			}
			return t.entries, nil
		case err != nil && !errors.Is(err, tar.ErrInsecurePath):
			return nil, fmt.Errorf("%s: %w", t.position(), describe(err))
		case h.Typeflag == tar.TypeXGlobalHeader || h.Typeflag == 'V': // GNU volume label
			continue
		}
		if ending == Marked && len(h.PAXRecords) > 0 { // a layer's names stay as Docker reads them
			unescapeXattrs(h)
		}
		if err := t.add(ctx, h); err != nil {
			return nil, entryError(cleanPath(h.Name), describe(err))
		}
	}
}

type tarReader struct {
	tar     *tar.Reader
	store   Putter
	budget  *Budget
	buf     []byte
	entries []Entry
}

func (t *tarReader) position() string {
	if len(t.entries) == 0 {
		return "at the start"
	}
	return fmt.Sprintf("after entry %.200q", "/"+t.entries[len(t.entries)-1].Path)
}

func describe(err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("the tar is truncated: %w", err)
	case errors.Is(err, tar.ErrHeader):
		return fmt.Errorf("damaged, or not a tar: %w", err)
	}
	return err
}

func (t *tarReader) add(ctx context.Context, h *tar.Header) error {
	n, err := newInode(h)
	if err != nil {
		return err
	}
	e := Entry{cleanPath(h.Name), n}
	if err := t.budget.admit(e); err != nil {
		return err
	}
	for off := int64(0); off < n.Size; off += repo.MaxChunk {
		if err := ctx.Err(); err != nil {
			return err
		}
		data := t.buf[:min(repo.MaxChunk, n.Size-off)]
		if _, err := io.ReadFull(t.tar, data); err != nil {
			return err
		}
		if bytes.Equal(data, zeros[:len(data)]) {
			continue
		}
		chunk, err := t.store.Put(data)
		if err != nil {
			return err
		}
		n.Data = append(n.Data, Piece{off, chunk})
	}
	t.entries = append(t.entries, e)
	return nil
}

func newInode(h *tar.Header) (*Inode, error) {
	typ, ok := tarTypes[h.Typeflag]
	if !ok {
		return nil, fmt.Errorf("unsupported tar entry type %q", h.Typeflag)
	}
	if uint64(h.Uid) >= math.MaxUint32 || uint64(h.Gid) >= math.MaxUint32 {
		return nil, fmt.Errorf("owner %d:%d is out of range", h.Uid, h.Gid)
	}
	n := &Inode{
		Type: typ, Perm: uint16(h.Mode & 0o7777), UID: uint32(h.Uid), GID: uint32(h.Gid),
		Sec: h.ModTime.Unix(), Nsec: uint32(h.ModTime.Nanosecond()), Xattrs: tarXattrs(h),
	}
	switch typ {
	case Regular:
		n.Size = h.Size
	case Symlink:
		n.Target = strings.Clone(h.Linkname)
	case HardLink:
		n.Target = cleanPath(h.Linkname)
	case CharDevice, BlockDevice:
		n.Major = uint32(min(uint64(h.Devmajor), math.MaxUint32))
		n.Minor = uint32(min(uint64(h.Devminor), math.MaxUint32))
	}
	return n, nil
}

// cleanPath confines a name to the root.
func cleanPath(name string) string {
	return strings.Clone(path.Clean("/" + name)[1:])
}

var gnuEscapes = strings.NewReplacer("%3D", "=", "%25", "%")

// unescapeXattrs undoes what GNU tar and bsdtar do to the names of attributes.
func unescapeXattrs(h *tar.Header) {
	const gnu, bsd = "SCHILY.xattr.", "LIBARCHIVE.xattr."
	records := map[string]string{}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, bsd); ok {
			plain, badName := url.PathUnescape(name)
			if data, badValue := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "=")); badName == nil && badValue == nil {
				records[gnu+plain] = string(data)
			}
		} else if _, twice := h.PAXRecords[bsd+strings.TrimPrefix(key, gnu)]; !twice {
			records[gnuEscapes.Replace(key)] = value
		}
	}
	h.PAXRecords = records
}

// tarXattrs copies the attributes out of a header, so that they do not keep it in memory.
func tarXattrs(h *tar.Header) (xattrs []Xattr) {
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, "SCHILY.xattr."); ok {
			xattrs = append(xattrs, Xattr{strings.Clone(name), strings.Clone(value)})
		} else if name, ok := textACLs[key]; ok && h.PAXRecords["SCHILY.xattr."+name] == "" {
			if acl, ok := parseTextACL(value); ok {
				xattrs = append(xattrs, Xattr{name, acl})
			}
		}
	}
	slices.SortFunc(xattrs, func(a, b Xattr) int {
		if a.Name == b.Name {
			return strings.Compare(b.Value, a.Value)
		}
		return strings.Compare(a.Name, b.Name)
	})
	return slices.CompactFunc(xattrs, func(a, b Xattr) bool { return a.Name == b.Name })
}

// tarStream bounds the bytes of a tar, and notices when a read finds none.
type tarStream struct {
	r         io.Reader
	read      int64
	exhausted bool
}

func (s *tarStream) Read(p []byte) (int, error) {
	n, err := s.r.Read(p)
	if s.read += int64(n); s.read > MaxBytes {
		return 0, errTooLarge
	}
	s.exhausted = n < len(p) && errors.Is(err, io.EOF)
	return n, err
}

// finish reads what follows the last entry.
func (s *tarStream) finish(ending Ending, buf []byte) error {
	if ending == Marked && s.exhausted {
		return errors.New("the tar is truncated: it has no end-of-archive marker")
	}
	for end := s.read + MaxPadding; s.read <= end; {
		n, err := s.Read(buf)
		switch {
		case ending == Marked && !bytes.Equal(buf[:n], zeros[:n]):
			return errors.New("the tar is damaged or concatenated: data follows its end-of-archive marker")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return describe(err)
		}
	}
	return fmt.Errorf("padding exceeds the limit of %d MiB", MaxPadding>>20)
}
