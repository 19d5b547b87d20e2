package fusefs

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

const (
	entryTimeout = time.Second
	attrTimeout  = 365 * 24 * time.Hour // attributes never change
)

// fileSystem answers the kernel. What it leaves out gives ENOSYS, after which the
// kernel stops asking: fallocate fails, and fsync succeeds at no cost.
type fileSystem struct {
	fuse.RawFileSystem
	*Mount
}

func (f *File) attr() fuse.Attr {
	size := uint64(f.device.Size())
	return fuse.Attr{Ino: f.inode, Size: size, Blocks: (size + 511) / 512, Blksize: 4096, Mode: syscall.S_IFREG | 0o600, Nlink: 1}
}

func (fs *fileSystem) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	fs.mu.RLock()
	f := fs.byName[name]
	fs.mu.RUnlock()
	if f == nil {
		return fuse.ENOENT
	}
	out.NodeId, out.Attr = f.inode, f.attr()
	out.SetEntryTimeout(entryTimeout)
	out.SetAttrTimeout(attrTimeout)
	return fuse.OK
}

func (fs *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: syscall.S_IFDIR | 0o700, Nlink: 2}
	} else if f := fs.file(in.NodeId); f != nil {
		out.Attr = f.attr()
		go f.preload()
	} else {
		return fuse.ENOENT
	}
	out.SetTimeout(attrTimeout)
	return fuse.OK
}

func (fs *fileSystem) SetAttr(<-chan struct{}, *fuse.SetAttrIn, *fuse.AttrOut) fuse.Status {
	return fuse.EPERM
}

func (fs *fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: 4096, Frsize: 4096, NameLen: 255}
	return fuse.OK
}

func (fs *fileSystem) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.OK
}

// ReadDir uses inode numbers as offsets, which stay valid while files come and go.
func (fs *fileSystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	fs.mu.RLock()
	defer fs.mu.RUnlock()
	for _, inode := range slices.Sorted(maps.Keys(fs.byInode)) {
		entry := fuse.DirEntry{Name: fs.byInode[inode].name, Mode: syscall.S_IFREG, Ino: inode, Off: inode}
		if inode > in.Offset && !out.AddDirEntry(entry) {
			break
		}
	}
	return fuse.OK
}

func (fs *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	f := fs.file(in.NodeId)
	if f == nil {
		return fuse.ENOENT
	}
	f.preload()
	out.OpenFlags = fuse.FOPEN_NOFLUSH | fuse.FOPEN_KEEP_CACHE
	if f.mode == Writable {
		out.OpenFlags = fuse.FOPEN_NOFLUSH | fuse.FOPEN_DIRECT_IO | fuse.FOPEN_PARALLEL_DIRECT_WRITES
	}
	return fuse.OK
}

func (fs *fileSystem) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

// Read is short only at the end of the file.
func (fs *fileSystem) Read(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	f := fs.file(in.NodeId)
	if f == nil {
		return nil, fuse.EIO
	}
	fs.reads.Add(1)
	size := uint64(f.device.Size())
	off := min(in.Offset, size)
	r := &request{file: f, interrupt: interrupt, thread: in.Pid, data: buf[:min(uint64(in.Size), size-off)]}
	defer r.finish()
	if err := f.device.ReadAt(r, r.data, int64(off)); err != nil {
		return nil, f.fail("read", off, err)
	}
	return &r.data, fuse.OK
}

func (fs *fileSystem) Write(interrupt <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	f := fs.file(in.NodeId)
	switch {
	case f == nil:
		return 0, fuse.EIO
	case f.mode != Writable:
		// The kernel has changed its cached pages already, and may hold one
		// locked until it has this answer.
		go fs.server.InodeNotify(f.inode, int64(in.Offset), int64(len(data)))
		return 0, fuse.EROFS
	case in.Offset+uint64(len(data)) > uint64(f.device.Size()):
		return 0, fuse.Status(syscall.ENOSPC)
	}
	r := &request{file: f, interrupt: interrupt, thread: in.Pid}
	defer r.finish()
	if err := f.device.WriteAt(r, data, int64(in.Offset)); err != nil {
		return 0, f.fail("write", in.Offset, err)
	}
	return uint32(len(data)), fuse.OK
}

// fail logs at most once a second for each file, since a guest can repeat a
// failing request at will.
func (f *File) fail(op string, off uint64, err error) fuse.Status {
	if now := time.Now().Unix(); f.ctx.Err() == nil && f.loggedAt.Swap(now) != now {
		slog.Error(op+" failed", "file", f.name, "offset", off, "error", err)
	}
	if op == "write" && (errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)) {
		return fuse.Status(syscall.ENOSPC)
	}
	return fuse.EIO
}
