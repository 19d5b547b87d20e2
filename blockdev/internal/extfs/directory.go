package extfs

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
)

// maxListing bounds the entries of one directory, each counting its name and 32 bytes.
const maxListing = 48 << 20

// Directory is what one holds.
type Directory struct {
	Parent uint32 // as ".." says
	Names  []Name // in byte order, without "." and ".."
	// Cost is about what the names take of memory.
	Cost int
}

// Name is an entry of a directory. It holds neither a slash nor NUL.
type Name struct {
	Name  string
	Inode uint32
}

// Directory reads every block and no hash index, so an index cannot hide a name.
func (f *FS) Directory(ctx context.Context, dir *Inode) (*Directory, error) {
	d := new(Directory)
	content, err := f.Content(ctx, dir)
	if err != nil {
		return nil, err
	}
	for _, r := range content.Runs {
		for at := r.Address; at < r.Address+r.Length; at += f.blockSize {
			block, err := f.metadata(ctx, at/f.blockSize)
			if err == nil {
				err = d.add(block)
			}
			if err != nil {
				return nil, fmt.Errorf("inode %d: %w", dir.Number, err)
			}
		}
	}
	names := d.Names
	slices.SortFunc(names, func(a, b Name) int { return strings.Compare(a.Name, b.Name) })
	for i := 1; i < len(names); i++ {
		if names[i].Name == names[i-1].Name {
			return nil, damaged("directory %d has the name %q twice", dir.Number, names[i].Name)
		}
	}
	return d, nil
}

func (d *Directory) add(block []byte) error {
	const header = 8
	for wide := len(block) == 1<<16; len(block) > 0; {
		if len(block) < header {
			return damaged("a directory entry is cut short")
		}
		inode, size, length := le.Uint32(block), int(le.Uint16(block[4:])), int(block[6])
		if wide && (size == 0 || size == 0xffff) {
			size = 1 << 16
		}
		if size < header+length || size > len(block) || size%4 != 0 {
			return damaged("a directory entry has an impossible length")
		}
		name := block[header : header+length]
		switch block = block[size:]; {
		case inode == 0 || string(name) == ".":
		case string(name) == "..":
			d.Parent = inode
		case length == 0 || bytes.ContainsAny(name, "/\x00"):
			return damaged("a directory has the impossible name %q", name)
		case d.Cost > maxListing:
			return fmt.Errorf("%w: the names of a directory come to over %d MiB", ErrLimit, maxListing>>20)
		default:
			d.Names, d.Cost = append(d.Names, Name{string(name), inode}), d.Cost+length+32
		}
	}
	return nil
}
