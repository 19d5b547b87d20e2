package ext4

import "math/bits"

const (
	groupBlocks    = 8 * blockSize
	inodeSize      = 256
	blockInodes    = blockSize / inodeSize
	bytesPerInode  = 16 << 10
	descriptorSize = 32
	flexInodes     = 1 << 18 // their tables fill half a group
)

// geometry fixes where the tables of a file system lie. The first group of each
// flex group holds the tables of all its groups:
//
//	superblock, descriptors | block bitmaps, inode bitmaps | inode tables | data
//
// Only group 0 has the first part. Each part starts at a multiple of a chunk.
type geometry struct {
	totalBlocks uint32
	groups      uint32
	groupInodes uint32 // a power of two
}

// newGeometry gives an inode to each 16 KiB, and up to four times as many
// to a tree of very many files.
func newGeometry(size int64, files int, inodeArena int64) geometry {
	g := geometry{totalBlocks: uint32(size / blockSize)}
	g.groups = ceilDiv(g.totalBlocks, groupBlocks)
	least := uint32(1) << bits.Len32(min(g.totalBlocks, groupBlocks)-1) / (bytesPerInode / blockSize)
	want := min(inodeArena, arenaFactor*int64(files))
	for g.groupInodes = least; g.groupInodes < 4*least; g.groupInodes *= 2 {
		if int64(max(1, g.totalBlocks/groupBlocks))*int64(g.groupInodes) >= want {
			break
		}
	}
	// A last group too short for its own tables is left out.
	if last := g.groups - 1; last > 0 && g.blocksIn(last) < g.descriptorBlocks()+g.tableBlocks()+4*chunkBlocks {
		g.groups, g.totalBlocks = last, last*groupBlocks
	}
	return g
}

func (g geometry) blocksIn(group uint32) uint32 {
	return min(groupBlocks, g.totalBlocks-group*groupBlocks)
}

func (g geometry) descriptorBlocks() uint32 { return ceilDiv(g.groups*descriptorSize, blockSize) }

func (g geometry) tableBlocks() uint32 { return g.groupInodes / blockInodes }

func (g geometry) flexGroups() uint32 { return flexInodes / g.groupInodes }

// superBlocks returns how many blocks at the start of a group hold a copy of the
// superblock and descriptors. Groups 0 and 1 and the powers of 3, 5 and 7 have one.
func (g geometry) superBlocks(group uint32) uint32 {
	for _, base := range []uint32{3, 5, 7} {
		n := group
		for n > 1 && n%base == 0 {
			n /= base
		}
		if n <= 1 {
			return 1 + g.descriptorBlocks()
		}
	}
	return 0
}

// tables returns the addresses of a group's bitmaps and inode table.
func (g geometry) tables(group uint32) (blockBitmap, inodeBitmap, inodeTable uint32) {
	i := group % g.flexGroups()
	first := group - i
	count := min(g.flexGroups(), g.groups-first)
	start := first*groupBlocks + roundUp(g.superBlocks(first), chunkBlocks)
	return start + i, start + count + i, start + roundUp(2*count, chunkBlocks) + i*g.tableBlocks()
}

func (b *builder) takeFixedBlocks() {
	for group := range b.groups {
		blockBitmap, inodeBitmap, inodeTable := b.tables(group)
		b.blocks.take(group*groupBlocks, b.superBlocks(group))
		b.blocks.take(blockBitmap, 1)
		b.blocks.take(inodeBitmap, 1)
		b.blocks.take(inodeTable, b.tableBlocks())
	}
}
