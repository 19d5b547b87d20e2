package volumefs

import (
	"context"
	"errors"
	"path"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"aenv/repo"
)

const (
	suffix = ".raw"
	// skipAfter is how many names of one subdirectory a listing reads before it
	// jumps past the rest.
	skipAfter = 64
)

// directory holds the volumes of a name, if there is such a name, and the next
// part of each longer name. Nothing is read until it is asked for.
type directory struct {
	fs.Inode
	fsys *fileSystem
	name string
	only *repo.Ref // if set, it holds this snapshot's volumes and no more
}

var (
	_ fs.NodeLookuper  = (*directory)(nil)
	_ fs.NodeReaddirer = (*directory)(nil)
	_ fs.NodeGetattrer = (*directory)(nil)
)

func (d *directory) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Mode, out.Nlink = 0o555, 1
	return 0
}

// snapshot returns an empty manifest if the directory is no name.
func (d *directory) snapshot() (ref repo.Ref, m *repo.Manifest, err error) {
	if d.only != nil {
		ref = *d.only
	} else if ref, err = d.fsys.repo.Resolve(d.fsys.ctx, d.name); errors.Is(err, repo.ErrNotFound) || errors.Is(err, repo.ErrInvalid) {
		return ref, &repo.Manifest{}, nil
	} else if err != nil {
		return ref, nil, err
	}
	m, err = d.fsys.repo.Manifest(d.fsys.ctx, ref.Manifest)
	return ref, m, err
}

func (d *directory) Lookup(ctx context.Context, entry string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	if volume, ok := strings.CutSuffix(entry, suffix); ok {
		ref, m, err := d.snapshot()
		if err != nil {
			return nil, d.fsys.errno(err)
		}
		if v, ok := m.Volume(volume); ok {
			return d.lookupFile(ctx, ref, v, out)
		}
	}
	name := path.Join(d.name, entry)
	if d.only != nil || repo.CheckName(name) != nil {
		return nil, syscall.ENOENT
	}
	if err := d.fsys.exists(name); err != nil {
		return nil, d.fsys.errno(err)
	}
	out.Mode, out.Nlink = 0o555, 1
	if old := d.GetChild(entry); old != nil && old.IsDir() {
		return old, 0
	}
	return d.NewInode(ctx, &directory{fsys: d.fsys, name: name}, fs.StableAttr{Mode: fuse.S_IFDIR}), 0
}

// lookupFile gives other contents another inode, so an open file never changes.
func (d *directory) lookupFile(ctx context.Context, ref repo.Ref, v repo.Volume, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	if old := d.GetChild(v.Name + suffix); old != nil {
		if f, ok := old.Operations().(*file); ok && f.ref.Manifest == ref.Manifest {
			f.describe(&out.Attr)
			return old, 0
		}
	}
	f, err := d.fsys.newFile(ref, v)
	if err != nil {
		return nil, d.fsys.errno(err)
	}
	f.describe(&out.Attr)
	return d.NewInode(ctx, f, fs.StableAttr{Mode: fuse.S_IFREG}), 0
}

// exists returns ErrNotFound unless name is a name, or leads to one.
func (f *fileSystem) exists(name string) error {
	if _, err := f.repo.Resolve(f.ctx, name); !errors.Is(err, repo.ErrNotFound) {
		return err
	}
	for ref, err := range f.repo.Names(f.ctx, name+"/", "") {
		if ref.Name != "" {
			return nil
		}
		return err
	}
	return repo.ErrNotFound
}

func (d *directory) Readdir(context.Context) (fs.DirStream, syscall.Errno) {
	_, m, err := d.snapshot()
	if err != nil {
		return nil, d.fsys.errno(err)
	}
	var entries []fuse.DirEntry
	seen := map[string]int{}
	for _, v := range m.Volumes {
		entries, seen[v.Name+suffix] = append(entries, fuse.DirEntry{Name: v.Name + suffix, Mode: fuse.S_IFREG}), 1
	}
	for after, more := "", d.only == nil; more; more = after != "" {
		if entries, after, err = d.listFrom(after, entries, seen); err != nil {
			return nil, d.fsys.errno(err)
		}
	}
	return fs.NewListDirStream(entries), 0
}

// listFrom appends subdirectories. In a large one it stops, and returns a name
// near that one's end to go on from.
func (d *directory) listFrom(after string, entries []fuse.DirEntry, seen map[string]int) ([]fuse.DirEntry, string, error) {
	prefix := strings.TrimPrefix(d.name+"/", "/")
	for ref, err := range d.fsys.repo.Names(d.fsys.ctx, prefix, after) {
		if err != nil && ref.Name == "" {
			return nil, "", err
		}
		entry, _, deeper := strings.Cut(strings.TrimPrefix(ref.Name, prefix), "/")
		if seen[entry]++; seen[entry] == 1 {
			entries = append(entries, fuse.DirEntry{Name: entry, Mode: fuse.S_IFDIR})
		}
		if end := prefix + entry + "/z"; deeper && seen[entry] == skipAfter {
			return entries, end, nil
		}
	}
	return entries, "", nil
}
