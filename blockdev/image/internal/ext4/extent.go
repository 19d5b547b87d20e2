package ext4

import (
	"slices"

	"aenv/blockdev/image/internal/cut"
	"aenv/blockdev/image/internal/tree"
)

// An extent tree node is a 12-byte header and 12-byte entries. The root is in the inode.
const (
	extentSize      = 12
	inodeExtents    = inlineBytes/extentSize - 1
	blockExtents    = blockSize/extentSize - 1
	maxExtentBlocks = 32768
)

// appendExtents maps n blocks of a file, from block logical, to those of a claim from at.
func appendExtents(extents []run, logical uint32, c *claim, at, n uint32) []run {
	for r := range c.slice(at, n) {
		r.at += logical - at
		if len(extents) > 0 {
			last := &extents[len(extents)-1]
			if last.at+last.n == r.at && last.start+last.n == r.start && last.n+r.n <= maxExtentBlocks {
				last.n += r.n
				continue
			}
		}
		extents = append(extents, r)
	}
	return extents
}

func (n *node) hasExtents() bool {
	return n.Type == tree.Regular || n.blocks > 0
}

// writeExtentTree sets a node's block map, and writes the blocks below it, if any.
func (b *builder) writeExtentTree(n *node, entries []run) error {
	if !n.hasExtents() {
		return nil
	}
	var depth uint16
	for ; len(entries) > inodeExtents; depth++ {
		level := &claim{key: cut.Mix(cut.Hash(n.key, "."), uint64(depth)), n: uint32(ceilDiv(len(entries), blockExtents))}
		if !b.blocks.place(level) {
			return b.errFull()
		}
		n.treeBlocks += level.n
		var parents []run
		for children := range slices.Chunk(entries, blockExtents) {
			block, at := make([]byte, blockSize), uint32(len(parents))
			encodeExtentNode(block, depth, children)
			b.putIn(level, at, block)
			parents = append(parents, run{at: children[0].at, start: level.address(at)})
		}
		entries = parents
	}
	encodeExtentNode(n.blockMap[:], depth, entries)
	return nil
}

func encodeExtentNode(dst []byte, depth uint16, entries []run) {
	le.PutUint16(dst[0:], 0xf30a)                        // eh_magic
	le.PutUint16(dst[2:], uint16(len(entries)))          // eh_entries
	le.PutUint16(dst[4:], uint16(len(dst)/extentSize-1)) // eh_max
	le.PutUint16(dst[6:], depth)                         // eh_depth
	for i, r := range entries {
		e := dst[(i+1)*extentSize:]
		le.PutUint32(e, r.at) // ee_block, ei_block
		if depth == 0 {
			le.PutUint16(e[4:], uint16(r.n)) // ee_len
			le.PutUint32(e[8:], r.start)     // ee_start_lo
		} else {
			le.PutUint32(e[4:], r.start) // ei_leaf_lo
		}
	}
}
