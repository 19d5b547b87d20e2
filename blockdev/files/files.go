// Package files lists, reads and compares the files of snapshots, without booting or
// mounting them. A file system is hostile input: no path in it leads to the host,
// and work on it is bounded.
package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"aenv/blockdev/internal/extfs"
	"aenv/repo"
)

// Classes of error, beside fs.ErrNotExist for a path that leads nowhere.
var (
	ErrFormat = extfs.ErrFormat
	ErrLimit  = extfs.ErrLimit
	// ErrInvalid marks a request that cannot be met, such as for the content of a directory.
	ErrInvalid = errors.New("invalid request")
)

const maxLinks = 40 // followed in one path

// Tree is the file system on one disk of a snapshot. It is meant for one task at a
// time, and its limits count all that it has done.
type Tree struct {
	// Flushed is false if the guest may have had writes in its memory that the disk lacks.
	Flushed bool

	fs     *extfs.FS
	disk   *repo.Stack
	remote []repo.RemoteLayer
}

// Open opens a disk of a manifest. The empty name is the root's.
func Open(ctx context.Context, reader *repo.Reader, m *repo.Manifest, volume string) (*Tree, error) {
	v, ok := m.Volume(cmp.Or(volume, repo.RootVolume))
	if !ok || !repo.IsDisk(v.Name) {
		return nil, fmt.Errorf("%w: the snapshot has no disk %.80q", ErrInvalid, cmp.Or(volume, repo.RootVolume))
	}
	disk, err := reader.Volume(ctx, v)
	if err != nil {
		return nil, err
	}
	system, err := extfs.Open(ctx, disk)
	if err != nil {
		return nil, fmt.Errorf("disk %s: %w", v.Name, err)
	}
	return &Tree{Flushed: m.Machine == nil || m.Machine.Flushed, fs: system, disk: disk, remote: v.Remote}, nil
}

// The values of File.Type.
const (
	Regular     = "file"
	Directory   = "directory"
	Symlink     = "symlink"
	CharDevice  = "char"
	BlockDevice = "block"
	FIFO        = "fifo"
	Socket      = "socket"
)

var types = map[fs.FileMode]string{
	0: Regular, fs.ModeDir: Directory, fs.ModeSymlink: Symlink, fs.ModeDevice | fs.ModeCharDevice: CharDevice,
	fs.ModeDevice: BlockDevice, fs.ModeNamedPipe: FIFO, fs.ModeSocket: Socket,
}

// File describes a file. The guest has chosen all of it.
type File struct {
	Path     string // absolute, and not always UTF-8
	Type     string
	Mode     uint16 // with the setuid, setgid and sticky bits
	UID, GID uint32
	Size     int64 // of a regular file
	Modified time.Time
	Target   string // of a link

	tree  *Tree
	inode *extfs.Inode
	// parent is the inode of the directory in which a walk has met it, if that has no other name for it.
	parent uint32
}

func (t *Tree) file(ctx context.Context, path string, number uint32) (*File, error) {
	n, err := t.fs.Inode(ctx, number)
	if err != nil {
		return nil, at(path, err)
	}
	f := &File{Path: path, Type: types[n.Mode], Mode: n.Perm, UID: n.UID, GID: n.GID, Modified: n.Modified, tree: t, inode: n}
	switch f.Type {
	case Regular:
		f.Size = n.Size
	case Symlink:
		f.Target, err = t.fs.Target(ctx, n)
	}
	return f, at(path, err)
}

func at(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%.300q: %w", path, err)
}

// find resolves a path as a process confined to the tree would, and with follow
// also a link at its end. The result bears the path as given, less empty and "." parts.
func (t *Tree) find(ctx context.Context, path string, follow bool) (*File, error) {
	if len(path) > extfs.MaxPath {
		return nil, fmt.Errorf("%w: a path has at most %d bytes", ErrInvalid, extfs.MaxPath)
	}
	left := split(path)
	path = "/" + strings.Join(left, "/")
	root, err := t.file(ctx, path, extfs.Root)
	if err != nil {
		return nil, err
	}
	chain := []*File{root}
	for links := 0; len(left) > 0; {
		dir, name := chain[len(chain)-1], left[0]
		if left = left[1:]; dir.Type != Directory {
			return nil, at(path, fs.ErrNotExist)
		} else if name == ".." {
			chain = chain[:max(1, len(chain)-1)]
			continue
		}
		next, err := t.child(ctx, dir, name)
		switch {
		case err != nil:
			return nil, err
		case next.Type != Symlink || len(left) == 0 && !follow:
			chain = append(chain, next)
		case links == maxLinks:
			return nil, at(path, fmt.Errorf("%w: it leads through over %d links", ErrLimit, maxLinks))
		default:
			if links, left = links+1, append(split(next.Target), left...); next.Target[0] == '/' {
				chain = chain[:1]
			}
		}
	}
	return chain[len(chain)-1], nil
}

func split(path string) []string {
	return slices.DeleteFunc(strings.Split(path, "/"), func(part string) bool { return part == "" || part == "." })
}

// child gives its result the directory's path.
func (t *Tree) child(ctx context.Context, dir *File, name string) (*File, error) {
	d, err := t.fs.Directory(ctx, dir.inode)
	if err != nil {
		return nil, at(dir.Path, err)
	}
	i, found := slices.BinarySearchFunc(d.Names, name, func(n extfs.Name, name string) int { return strings.Compare(n.Name, name) })
	if !found {
		return nil, at(dir.Path, fs.ErrNotExist)
	}
	return t.file(ctx, dir.Path, d.Names[i].Inode)
}

// Find returns the file that a path leads to, following links inside the tree.
func (t *Tree) Find(ctx context.Context, path string) (*File, error) { return t.find(ctx, path, true) }

// Read opens the regular file that a path leads to. Reading ends with ctx.
func (t *Tree) Read(ctx context.Context, path string) (*io.SectionReader, error) {
	f, err := t.Find(ctx, path)
	if err != nil {
		return nil, err
	}
	return f.Read(ctx)
}

// Read opens a regular file. Reading ends with ctx.
func (f *File) Read(ctx context.Context) (*io.SectionReader, error) {
	if f.Type != Regular {
		return nil, fmt.Errorf("%w: %.300q is a %s, and no regular file", ErrInvalid, f.Path, f.Type)
	}
	content, err := f.tree.fs.Content(ctx, f.inode)
	if err != nil {
		return nil, at(f.Path, err)
	}
	return io.NewSectionReader(contentReader{ctx, content}, 0, f.Size), nil
}

type contentReader struct {
	ctx     context.Context
	content *extfs.Content
}

func (r contentReader) ReadAt(p []byte, off int64) (int, error) {
	if err := r.content.ReadAt(r.ctx, p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}
