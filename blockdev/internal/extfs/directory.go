package extfs

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
)

// maxNames bounds one directory.
const maxNames = 1 << 21

// Name is an entry of a directory. It holds neither a slash nor NUL.
type Name struct {
	Name  string
	Inode uint32
}

// Names lists a directory in byte order, without "." and "..". It reads every block
// and no hash index, so an index cannot hide a name.
func (f *FS) Names(ctx context.Context, dir *Inode) (names []Name, err error) {
	content, err := f.Content(ctx, dir)
	if err != nil {
		return nil, err
	}
	for _, r := range content.Runs {
		for at := r.Address; at < r.Address+r.Length; at += f.blockSize {
			block, err := f.metadata(ctx, at/f.blockSize)
			if err == nil {
				names, err = f.appendNames(names, block)
			}
			if err != nil {
				return nil, fmt.Errorf("inode %d: %w", dir.Number, err)
			}
		}
	}
	slices.SortFunc(names, func(a, b Name) int { return strings.Compare(a.Name, b.Name) })
	for i := 1; i < len(names); i++ {
		if names[i].Name == names[i-1].Name {
			return nil, damaged("directory %d has the name %q twice", dir.Number, names[i].Name)
		}
	}
	return names, nil
}

func (f *FS) appendNames(names []Name, block []byte) ([]Name, error) {
	const header = 8
	for len(block) > 0 {
		if len(block) < header {
			return nil, damaged("a directory entry is cut short")
		}
		inode, size, length := le.Uint32(block), int(le.Uint16(block[4:])), int(block[6])
		if f.blockSize == 1<<16 && (size == 0 || size == 0xffff) {
			size = 1 << 16
		}
		if size < header+length || size > len(block) || size%4 != 0 {
			return nil, damaged("a directory entry has an impossible length")
		}
		name := block[header : header+length]
		switch block = block[size:]; {
		case inode == 0 || string(name) == "." || string(name) == "..":
		case length == 0 || bytes.ContainsAny(name, "/\x00"):
			return nil, damaged("a directory has the impossible name %q", name)
		case len(names) == maxNames:
			return nil, fmt.Errorf("%w: a directory has over %d names", ErrLimit, maxNames)
		default:
			names = append(names, Name{string(name), inode})
		}
	}
	return names, nil
}
