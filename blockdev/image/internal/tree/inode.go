// Package tree models an image's files as inodes whose contents are chunks. It
// reads layers from tars and listings, and stacks them as a container runtime does.
package tree

import (
	"errors"
	"fmt"
	"strings"

	"aenv/repo"
)

// Limits on an image, over all of its layers.
const (
	MaxBytes      = 1 << 40  // unpacked bytes, counting the holes of sparse files
	MaxInodes     = 1 << 23  // entries, and directories that entries imply
	MaxMetadata   = 2 << 30  // bytes of paths, extended attributes, and link targets each time they are followed
	MaxPath       = 4095     // bytes in a path or link target
	MaxName       = 255      // bytes in one component of a path
	MaxDepth      = 1024     // components in a path, after following symlinks
	MaxSymlinks   = 40       // symlinks followed in resolving one path
	MaxXattrBytes = 64 << 10 // names and values on one entry
)

// Type is a file type, with the values of st_mode.
type Type uint16

// The types of file. HardLink occurs only in an Entry, never in a Tree.
const (
	HardLink    Type = 0
	FIFO        Type = 0o010000
	CharDevice  Type = 0o020000
	Directory   Type = 0o040000
	BlockDevice Type = 0o060000
	Regular     Type = 0o100000
	Symlink     Type = 0o120000
)

// Inode is a file apart from its names.
type Inode struct {
	Type         Type
	Perm         uint16 // with the setuid, setgid and sticky bits
	UID, GID     uint32
	Nsec         uint32 // with Sec, the modification time
	Sec          int64
	Major, Minor uint32
	Size         int64   // of a regular file
	Data         []Piece // ascending; the gaps are holes
	Target       string  // of a link
	Xattrs       []Xattr // sorted by name
	Children     map[string]*Inode
	Shared       bool // may have more than one name

	layer int32 // the last layer that wrote it
}

// Piece is a chunk of a file. Its offset is a multiple of repo.MaxChunk.
type Piece struct {
	Offset int64
	Chunk  *repo.Chunk
}

// Xattr is an extended attribute as setxattr(2) takes it.
type Xattr struct{ Name, Value string }

// Entry is one member of a layer. Path is clean and relative to the root, which is "".
type Entry struct {
	Path string
	*Inode
}

// Budget counts what the layers of one image have used of the limits.
type Budget struct{ bytes, inodes, metadata int64 }

// admit checks an entry and charges it to the budget.
func (b *Budget) admit(e Entry) error {
	if err := errors.Join(checkPath(e.Path), e.check()); err != nil {
		return err
	}
	if e.Size > MaxBytes-b.bytes {
		return errTooLarge
	}
	b.bytes += e.Size
	return errors.Join(b.addInode(), b.addMetadata(len(e.Path)+len(e.Target)+e.xattrBytes()+32*len(e.Xattrs)))
}

var errTooLarge = fmt.Errorf("unpacked size exceeds the limit of %d GiB", MaxBytes>>30)

func (b *Budget) addMetadata(n int) error {
	if b.metadata += int64(n); b.metadata > MaxMetadata {
		return fmt.Errorf("paths, link targets and extended attributes exceed the limit of %d GiB", MaxMetadata>>30)
	}
	return nil
}

func (b *Budget) addInode() error {
	if b.inodes++; b.inodes > MaxInodes {
		return fmt.Errorf("image exceeds the limit of %d files", MaxInodes)
	}
	return nil
}

func checkPath(p string) error {
	switch {
	case len(p) > MaxPath:
		return fmt.Errorf("path exceeds the limit of %d bytes", MaxPath)
	case strings.Contains(p, "\x00"):
		return errors.New("path contains a NUL byte")
	case p == "":
		return nil
	}
	for name := range strings.SplitSeq(p, "/") {
		if name == "" || name == "." || name == ".." {
			return errors.New("path is not clean")
		}
	}
	return nil
}

func (n *Inode) check() error {
	switch {
	case n.Size < 0 || n.Perm > 0o7777 || n.Nsec >= 1e9:
		return errors.New("size, mode or time is out of range")
	case n.xattrBytes() > MaxXattrBytes:
		return fmt.Errorf("extended attributes exceed the limit of %d bytes", MaxXattrBytes)
	}
	switch n.Type {
	case Regular, Directory, FIFO:
	case CharDevice, BlockDevice:
		if n.Major >= 1<<12 || n.Minor >= 1<<20 {
			return fmt.Errorf("device number %d:%d exceeds Linux's 4095:1048575", n.Major, n.Minor)
		}
	case HardLink:
		return checkPath(n.Target)
	case Symlink:
		if n.Target == "" || len(n.Target) > MaxPath || strings.Contains(n.Target, "\x00") {
			return fmt.Errorf("symlink target must have 1 to %d bytes, none of them NUL", MaxPath)
		}
	default:
		return fmt.Errorf("unknown file type %#o", n.Type)
	}
	return nil
}

func (n *Inode) xattrBytes() (total int) {
	for _, x := range n.Xattrs {
		total += len(x.Name) + len(x.Value)
	}
	return total
}

// entryError names the entry that err is about.
func entryError(path string, err error) error {
	return fmt.Errorf("entry %.200q: %w", "/"+path, err)
}
