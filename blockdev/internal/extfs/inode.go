package extfs

import (
	"context"
	"fmt"
	"io/fs"
	"time"
)

// Root is the number of the root directory's inode.
const Root = 2

// MaxPath is the longest path or link target, as in Linux.
const MaxPath = 4095

const (
	flagEncrypted = 0x800
	flagExtents   = 0x80000
	flagInline    = 0x10000000
	mapSize       = 60
)

// Inode is a file apart from its names.
type Inode struct {
	Number   uint32
	Mode     fs.FileMode // its type alone
	Perm     uint16      // with the setuid, setgid and sticky bits
	UID, GID uint32
	Size     int64
	Modified time.Time
	Device   uint64 // tells one device's numbers from another's

	flags    uint32
	blockMap [mapSize]byte
}

var fileTypes = map[uint16]fs.FileMode{
	0o01: fs.ModeNamedPipe, 0o02: fs.ModeDevice | fs.ModeCharDevice, 0o04: fs.ModeDir, 0o06: fs.ModeDevice,
	0o10: 0, 0o12: fs.ModeSymlink, 0o14: fs.ModeSocket,
}

// Inode reads an inode. Calls may run concurrently.
func (f *FS) Inode(ctx context.Context, number uint32) (*Inode, error) {
	if number == 0 || number > f.inodes {
		return nil, damaged("it refers to inode %d of %d", number, f.inodes)
	}
	table, err := f.inodeTable(ctx, int64((number-1)/f.groupInodes))
	if err != nil {
		return nil, err
	}
	raw := make([]byte, min(f.inodeSize, 256))
	if err := f.read(ctx, raw, table*f.blockSize+int64((number-1)%f.groupInodes)*f.inodeSize); err != nil {
		return nil, err
	}
	mode := le.Uint16(raw)
	n := &Inode{
		Number: number, Perm: mode & 0o7777, Size: int64(le.Uint32(raw[0x4:])), flags: le.Uint32(raw[0x20:]), blockMap: [mapSize]byte(raw[0x28:]),
		UID: uint32(le.Uint16(raw[0x2:])) | uint32(le.Uint16(raw[0x78:]))<<16,
		GID: uint32(le.Uint16(raw[0x18:])) | uint32(le.Uint16(raw[0x7a:]))<<16,
	}
	var known bool
	if n.Mode, known = fileTypes[mode>>12]; n.Mode.IsRegular() || f.incompat&largeDirs != 0 {
		n.Size |= int64(le.Uint32(raw[0x6c:])) << 32
	}
	if !known || le.Uint16(raw[0x1a:]) == 0 || n.Size < 0 || n.Size > f.blockSize<<32 {
		return nil, damaged("inode %d is unused, or has an impossible type or size", number)
	}
	if n.Mode&fs.ModeDevice != 0 {
		n.Device = le.Uint64(n.blockMap[:])
	}
	var extra uint32
	if len(raw) > 128 && le.Uint16(raw[0x80:]) >= 12 {
		extra = le.Uint32(raw[0x88:])
	}
	n.Modified = time.Unix(int64(int32(le.Uint32(raw[0x10:])))+int64(extra&3)<<32, int64(extra>>2)).UTC()
	return n, nil
}

func (f *FS) inodeTable(ctx context.Context, group int64) (int64, error) {
	perBlock := f.blockSize / f.descriptorSize
	index := group / perBlock
	block := 1024/f.blockSize + 1 + index
	if f.incompat&metaGroups != 0 && index >= max(f.firstMetaGroup, 1) {
		if block = f.firstBlock + index*perBlock*f.groupBlocks; f.hasSuperblock(index * perBlock) {
			block++
		}
	}
	if block >= f.blocks {
		return 0, damaged("it has no group %d", group)
	}
	raw := make([]byte, min(f.descriptorSize, 64))
	if err := f.read(ctx, raw, block*f.blockSize+group%perBlock*f.descriptorSize); err != nil {
		return 0, err
	}
	table := int64(le.Uint32(raw[0x8:]))
	if len(raw) > 32 {
		table |= int64(le.Uint32(raw[0x28:])) << 32
	}
	if table <= 0 || table >= f.blocks {
		return 0, damaged("the inodes of group %d lie outside it", group)
	}
	return table, nil
}

func (f *FS) hasSuperblock(group int64) bool {
	for _, base := range []int64{3, 5, 7} {
		n := group
		for n > 1 && n%base == 0 {
			n /= base
		}
		if n <= 1 {
			return true
		}
	}
	return !f.sparse
}

// Target reads a symbolic link.
func (f *FS) Target(ctx context.Context, n *Inode) (string, error) {
	switch {
	case n.Size == 0 || n.Size > MaxPath:
		return "", damaged("inode %d is a link of %d bytes", n.Number, n.Size)
	case n.Size < mapSize && n.flags&flagEncrypted == 0:
		return string(n.blockMap[:n.Size]), nil
	}
	content, err := f.Content(ctx, n)
	if err != nil {
		return "", err
	}
	target := make([]byte, n.Size)
	if err := f.spend(ctx, n.Size); err != nil {
		return "", err
	}
	if err := content.ReadAt(ctx, target, 0); err != nil {
		return "", fmt.Errorf("read a link: %w", err)
	}
	return string(target), nil
}
