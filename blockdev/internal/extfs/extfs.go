// Package extfs reads ext2, ext3 and ext4 file systems that nobody vouches for.
// Every structure is checked before use, and all work is bounded.
package extfs

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
)

// Classes of error.
var (
	ErrFormat = errors.New("unreadable file system")
	ErrLimit  = errors.New("past a limit")
)

// maxMetadata bounds the directories, block maps and journal records that one FS reads.
const maxMetadata = 1 << 30

var le = binary.LittleEndian

// Disk is what holds a file system. ReadAt may run concurrently.
type Disk interface {
	ReadAt(ctx context.Context, p []byte, off int64) error
	Size() int64
}

// FS is a file system as a kernel would see it after replaying its journal. It is
// meant for one task, since its limits count all that it has done.
type FS struct {
	disk Disk
	geometry
	// journal has the later version of some blocks.
	journal map[int64]logged
	budget  atomic.Int64
}

// geometry is what the superblock says.
type geometry struct {
	blockSize, blocks, firstBlock, groupBlocks int64
	inodes, groupInodes, journalInode          uint32
	inodeSize, descriptorSize                  int64
	// firstMetaGroup is the first block of descriptors that lies in its own groups.
	firstMetaGroup int64
	incompat       uint32
	sparse         bool
}

// The incompatible features.
const (
	hasFileType = 0x2
	needsReplay = 0x4
	metaGroups  = 0x10
	wide        = 0x80
	largeDirs   = 0x4000
	// The others are extents, multi-mount protection, flexible groups, attributes in
	// inodes, a checksum seed, inline data, encryption and case folding.
	knownFeatures = hasFileType | needsReplay | metaGroups | wide | largeDirs | 0x40 | 0x100 | 0x200 | 0x400 | 0x2000 | 0x8000 | 0x10000 | 0x20000
)

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrFormat, fmt.Sprintf(format, args...))
}

// Open reads the superblock and the journal.
func Open(ctx context.Context, disk Disk) (*FS, error) {
	f := &FS{disk: disk}
	// A sound file system holds each structure once, and a task may read it for several names.
	f.budget.Store(min(maxMetadata, 8*disk.Size()))
	if err := f.readSuperblock(ctx); err != nil || f.incompat&needsReplay == 0 {
		return f, err
	}
	journal, err := f.replay(ctx)
	if err != nil {
		return nil, fmt.Errorf("replay the journal: %w", err)
	}
	before := f.blockSize
	f.journal = journal
	if err = f.readSuperblock(ctx); err == nil && f.blockSize != before {
		err = damaged("its journal changes the block size")
	}
	return f, err
}

func (f *FS) readSuperblock(ctx context.Context) error {
	s := make([]byte, 1024)
	if err := f.read(ctx, s, 1024); err != nil {
		return err
	}
	if le.Uint16(s[0x38:]) != 0xef53 {
		return damaged("it is not ext2, ext3 or ext4")
	}
	g := geometry{
		blockSize: 1024 << min(le.Uint32(s[0x18:]), 20), blocks: int64(le.Uint32(s[0x4:])),
		firstBlock: int64(le.Uint32(s[0x14:])), groupBlocks: int64(le.Uint32(s[0x20:])),
		inodes: le.Uint32(s), groupInodes: le.Uint32(s[0x28:]), journalInode: le.Uint32(s[0xe0:]),
		inodeSize: 128, descriptorSize: 32, firstMetaGroup: int64(le.Uint32(s[0x104:])),
		incompat: le.Uint32(s[0x60:]), sparse: le.Uint32(s[0x64:])&0x1 != 0,
	}
	if le.Uint32(s[0x4c:]) > 0 {
		g.inodeSize = int64(le.Uint16(s[0x58:]))
	}
	if g.incompat&wide != 0 {
		g.blocks |= int64(le.Uint32(s[0x150:])) << 32
		g.descriptorSize = int64(le.Uint16(s[0xfe:]))
	}
	const hasJournal, fewBackups = 0x4, 0x200
	compat := le.Uint32(s[0x5c:])
	fits := func(size, least int64) bool { return size >= least && size <= g.blockSize && size&(size-1) == 0 }
	switch {
	case g.incompat&^knownFeatures != 0:
		return damaged("it needs the unknown features %#x", g.incompat&^knownFeatures)
	case g.incompat&needsReplay != 0 && compat&hasJournal == 0:
		return damaged("it asks for the replay of a journal that it does not have")
	case g.incompat&metaGroups != 0 && compat&fewBackups != 0:
		return damaged("meta_bg together with sparse_super2 is not supported")
	case g.blockSize > 64<<10 || !fits(g.inodeSize, 128) || !fits(g.descriptorSize, 32) || g.groupInodes == 0 || g.groupBlocks == 0 || g.groupBlocks > 1<<28:
		return damaged("its superblock gives impossible sizes")
	case g.blocks <= g.firstBlock || g.blocks > f.disk.Size()/g.blockSize:
		return damaged("its %d blocks do not fit the disk", g.blocks)
	}
	f.geometry = g
	return nil
}

// read takes each block from the journal if that has it.
func (f *FS) read(ctx context.Context, p []byte, off int64) error {
	if off < 0 || off > f.disk.Size()-int64(len(p)) {
		return damaged("it refers to byte %d, outside the disk", off)
	}
	if err := f.disk.ReadAt(ctx, p, off); err != nil || len(f.journal) == 0 {
		return err
	}
	for len(p) > 0 {
		skip := off % f.blockSize
		part := p[:min(int64(len(p)), f.blockSize-skip)]
		if later, ok := f.journal[off/f.blockSize]; ok {
			if err := f.disk.ReadAt(ctx, part, later.block*f.blockSize+skip); err != nil {
				return err
			}
			if later.escaped && skip < int64(len(journalMagic)) {
				copy(part, journalMagic[skip:])
			}
		}
		p, off = p[len(part):], off+int64(len(part))
	}
	return nil
}

func (f *FS) spend(ctx context.Context, bytes int64) error {
	if f.budget.Add(-bytes) < 0 {
		return fmt.Errorf("%w: its metadata comes to over %d MiB, or to 8 times its disk", ErrLimit, maxMetadata>>20)
	}
	return ctx.Err()
}

// metadata reads one block.
func (f *FS) metadata(ctx context.Context, block int64) ([]byte, error) {
	if block <= 0 || block >= f.blocks {
		return nil, damaged("it refers to block %d of %d", block, f.blocks)
	}
	if err := f.spend(ctx, f.blockSize); err != nil {
		return nil, err
	}
	data := make([]byte, f.blockSize)
	return data, f.read(ctx, data, block*f.blockSize)
}
