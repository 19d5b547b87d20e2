package volumefs

import (
	"context"
	"fmt"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"aenv/repo"
)

// block is the grain of holes.
const block = 4096

// file is one volume of one manifest. Its handles are open stacks.
type file struct {
	fs.Inode
	fsys   *fileSystem
	ref    repo.Ref
	volume repo.Volume
	data   int64 // at most; layers may overlap
}

var (
	_ fs.NodeGetattrer = (*file)(nil)
	_ fs.NodeOpener    = (*file)(nil)
	_ fs.NodeReader    = (*file)(nil)
	_ fs.NodeLseeker   = (*file)(nil)
)

func (f *fileSystem) newFile(ref repo.Ref, v repo.Volume) (*file, error) {
	var data int64
	if len(v.Remote) > 0 {
		data = v.Size
	}
	for _, d := range v.Layers {
		info, err := f.repo.Layer(f.ctx, d)
		if err != nil {
			return nil, err
		}
		data += info.Bytes
	}
	return &file{fsys: f, ref: ref, volume: v, data: min(data, v.Size)}, nil
}

func (f *file) describe(out *fuse.Attr) {
	out.Mode, out.Nlink, out.Size = 0o444, 1, uint64(f.volume.Size)
	out.Blksize, out.Blocks = repo.MaxChunk, uint64(f.data+511)/512
	if t := f.ref.Time; !t.IsZero() {
		out.SetTimes(&t, &t, &t)
	}
}

func (f *file) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	f.describe(&out.Attr)
	return 0
}

func (f *file) Open(_ context.Context, flags uint32) (fs.FileHandle, uint32, syscall.Errno) {
	if flags&syscall.O_ACCMODE != syscall.O_RDONLY {
		return nil, 0, syscall.EROFS
	}
	stack, err := f.fsys.reader.Volume(f.fsys.ctx, f.volume)
	if err != nil {
		return nil, 0, f.errno(err)
	}
	return stack, fuse.FOPEN_KEEP_CACHE, 0
}

func (f *file) Read(_ context.Context, handle fs.FileHandle, p []byte, off int64) (fuse.ReadResult, syscall.Errno) {
	if off >= f.volume.Size {
		return fuse.ReadResultData(nil), 0
	}
	p = p[:min(int64(len(p)), f.volume.Size-off)]
	if err := handle.(*repo.Stack).ReadAt(f.fsys.ctx, p, off); err != nil {
		return nil, f.errno(err)
	}
	return fuse.ReadResultData(p), 0
}

// Lseek finds data and holes from the index alone.
func (f *file) Lseek(_ context.Context, handle fs.FileHandle, off uint64, whence uint32) (uint64, syscall.Errno) {
	if off >= uint64(f.volume.Size) {
		return 0, syscall.ENXIO
	}
	if len(f.volume.Remote) > 0 { // the index does not know its holes
		if whence == unix.SEEK_DATA {
			return off, 0
		}
		return uint64(f.volume.Size), 0
	}
	hole := int64(off) &^ (block - 1) // the first block not known to hold data
	for e, err := range handle.(*repo.Stack).Extents(f.fsys.ctx, hole, f.volume.Size) {
		if err != nil {
			return 0, f.errno(err)
		} else if e.Chunk == nil {
			continue
		} else if whence == unix.SEEK_DATA {
			return max(off, uint64(e.Offset&^(block-1))), 0
		} else if e.Offset >= hole+block {
			break
		}
		hole = (e.End() + block - 1) &^ (block - 1)
	}
	if whence == unix.SEEK_DATA {
		return 0, syscall.ENXIO
	}
	return max(off, uint64(min(hole, f.volume.Size))), 0
}

func (f *file) errno(err error) syscall.Errno {
	return f.fsys.errno(fmt.Errorf("read %s: %w", f.Path(nil), err))
}
