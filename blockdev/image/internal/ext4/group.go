package ext4

import (
	"cmp"
	"slices"

	"aenv/blockdev/image/internal/tree"
	"aenv/repo"
)

const (
	groupInodesUninit = 1
	groupBlocksUninit = 2
	groupTableZeroed  = 4

	descriptorChunk = 4 * blockSize // small, as every change to the tree changes one
)

// groupUse is what a group's descriptor says of its contents.
type groupUse struct {
	freeBlocks, freeInodes, dirs uint32
	unusedInodes                 uint32 // at the end of its table
	flags                        uint16
}

// writeTables writes everything that has a fixed place.
func (b *builder) writeTables() {
	uses := make([]groupUse, b.groups)
	b.writeInodes(uses)
	blockBitmaps, inodeBitmaps := tableWriter{b: b}, tableWriter{b: b}
	for group := range b.groups {
		b.writeBitmaps(group, &uses[group], &blockBitmaps, &inodeBitmaps)
	}
	blockBitmaps.flush()
	inodeBitmaps.flush()
	b.writeSuper(0, uses, b.encodeDescriptors(uses))

	// Nothing keeps the counts in the backups up to date, and e2fsck recounts
	// after using one. Leaving them out makes the backups the same for every tree.
	clear(uses)
	descriptors := b.encodeDescriptors(uses)
	for group := uint32(1); group < b.groups; group++ {
		if b.superBlocks(group) > 0 {
			b.writeSuper(group, uses, descriptors)
		}
	}
}

func (b *builder) writeInodes(uses []groupUse) {
	nodes := slices.Concat(b.nodes, []*node{b.journal})
	slices.SortFunc(nodes, func(x, y *node) int { return cmp.Compare(x.ino, y.ino) })
	w := tableWriter{b: b}
	for _, n := range nodes {
		group, i := (n.ino-1)/b.groupInodes, (n.ino-1)%b.groupInodes
		_, _, table := b.tables(group)
		encodeInode(w.block(table + i/blockInodes)[i%blockInodes*inodeSize:], n)
		if n.Type == tree.Directory {
			uses[group].dirs++
		}
	}
	w.flush()
}

// writeBitmaps counts a group's use, and writes the bitmaps that the kernel cannot work out.
func (b *builder) writeBitmaps(group uint32, use *groupUse, blockBitmaps, inodeBitmaps *tableWriter) {
	blocks := b.blocks.used.bytes(group*groupBlocks, groupBlocks)
	inodes := b.inodes.used.bytes(group*b.groupInodes, b.groupInodes)
	usedBlocks, _ := countBits(blocks)
	usedInodes, end := countBits(inodes)
	use.freeBlocks, use.freeInodes = b.blocksIn(group)-usedBlocks, b.groupInodes-usedInodes
	use.unusedInodes, use.flags = b.groupInodes-end, groupTableZeroed

	write := func(dst, bits []byte, valid uint32) {
		copy(dst, bits)
		setBits(dst, valid, pageBits-valid)
	}
	blockBitmap, inodeBitmap, _ := b.tables(group)
	if usedInodes == 0 {
		use.flags |= groupInodesUninit
	} else {
		write(inodeBitmaps.block(inodeBitmap), inodes, b.groupInodes)
	}
	if usedInodes == 0 && usedBlocks == b.superBlocks(group) && group != b.groups-1 {
		use.flags |= groupBlocksUninit
	} else {
		write(blockBitmaps.block(blockBitmap), blocks, b.blocksIn(group))
	}
}

func (b *builder) encodeDescriptors(uses []groupUse) []byte {
	table := make([]byte, len(uses)*descriptorSize)
	for group, use := range uses {
		d := table[group*descriptorSize:]
		blockBitmap, inodeBitmap, inodeTable := b.tables(uint32(group))
		le.PutUint32(d[0x00:], blockBitmap)
		le.PutUint32(d[0x04:], inodeBitmap)
		le.PutUint32(d[0x08:], inodeTable)
		le.PutUint16(d[0x0c:], uint16(use.freeBlocks))
		le.PutUint16(d[0x0e:], uint16(use.freeInodes))
		le.PutUint16(d[0x10:], uint16(use.dirs))
		le.PutUint16(d[0x12:], use.flags)
		le.PutUint16(d[0x1c:], uint16(use.unusedInodes))
		le.PutUint16(d[0x1e:], crc16(append(le.AppendUint32([]byte(volumeUUID), uint32(group)), d[:0x1e]...)))
	}
	return table
}

// crc16 is the checksum of descriptors: polynomial 0x8005, reflected, from all ones.
func crc16(data []byte) uint16 {
	crc := uint16(0xffff)
	for _, x := range data {
		crc ^= uint16(x)
		for range 8 {
			crc = crc>>1 ^ crc&1*0xa001
		}
	}
	return crc
}

// tableWriter gathers the blocks of a table into one chunk for each aligned 64 KiB.
type tableWriter struct {
	b     *builder
	start uint32
	data  []byte
}

// block returns the bytes of a block to fill in. Addresses must not decrease.
func (w *tableWriter) block(address uint32) []byte {
	if len(w.data) == 0 || address/chunkBlocks != w.start/chunkBlocks {
		w.flush()
		w.start = address
	}
	at := int(address-w.start) * blockSize
	w.data = append(slices.Grow(w.data, repo.MaxChunk-len(w.data)), make([]byte, at+blockSize-len(w.data))...)
	return w.data[at:]
}

func (w *tableWriter) flush() {
	if len(w.data) > 0 {
		w.b.putAt(w.start, w.data)
		w.data = w.data[:0]
	}
}
