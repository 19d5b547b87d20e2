package ext4

import (
	"fmt"
	"math/bits"
	"slices"

	"aenv/blockdev/image/internal/cut"
	"aenv/blockdev/image/internal/tree"
)

// A directory that outgrows one block is a hash tree:
//
//	root | leaves, in hash order | index nodes, if the root cannot list the leaves
const (
	dotsSize    = 24 // of the entries "." and ".."
	rootOffset  = 32 // of the index entries in the root
	nodeOffset  = 8  // and in an index node
	rootEntries = (blockSize - rootOffset) / 8
	nodeFill    = 480 // of 511, which leaves the kernel room to split leaves
)

var direntTypes = [16]byte{
	tree.Regular >> 12: 1, tree.Directory >> 12: 2, tree.CharDevice >> 12: 3,
	tree.BlockDevice >> 12: 4, tree.FIFO >> 12: 5, tree.Symlink >> 12: 7,
}

type dirent struct {
	name string
	node *node
	hash uint32
}

func (e dirent) size() int { return 8 + roundUp(len(e.name), 4) }

type directory struct {
	entries []dirent   // ascending in hash
	leaves  [][]dirent // nil unless it is a hash tree
}

// layOut divides the entries among leaves, and returns the directory's blocks.
// Leaves come from halving the range of hashes, so a new name changes one leaf.
func (d *directory) layOut() (uint32, error) {
	before := make([]int, len(d.entries)+1)
	for i, e := range d.entries {
		before[i+1] = before[i] + e.size()
	}
	if dotsSize+before[len(d.entries)] <= blockSize {
		return 1, nil
	}
	rank := func(i int) uint64 { return uint64(bits.LeadingZeros32(d.entries[i-1].hash ^ d.entries[i].hash)) }
	fits := func(lo, hi int) bool { return before[hi]-before[lo] <= blockSize }
	for lo, hi := range cut.Ranges(len(d.entries), rank, fits) {
		d.leaves = append(d.leaves, d.entries[lo:hi])
	}
	if d.indexNodes() > rootEntries {
		return 0, fmt.Errorf("%d entries are more than an ext4 directory can index", len(d.entries))
	}
	return uint32(1 + len(d.leaves) + d.indexNodes()), nil
}

func (d *directory) indexNodes() int {
	if len(d.leaves) <= rootEntries {
		return 0
	}
	return ceilDiv(len(d.leaves), nodeFill)
}

// writeLargeDir stores a directory in chunks that an added leaf does not shift.
func (b *builder) writeLargeDir(n *node) []run {
	data, leaves := encodeDir(n), n.dir.leaves
	put := func(lo, hi int) { b.putIn(n.own, uint32(lo), data[lo*blockSize:hi*blockSize]) }
	put(0, 1)
	rank := func(i int) uint64 { return cut.Mix(0, uint64(leaves[i][0].hash)) }
	for lo, hi := range cut.Ranges(len(leaves), rank, func(lo, hi int) bool { return hi-lo <= chunkBlocks }) {
		put(1+lo, 1+hi)
	}
	for i := 1 + len(leaves); i < int(n.blocks); i += chunkBlocks {
		put(i, min(i+chunkBlocks, int(n.blocks)))
	}
	return appendExtents(nil, 0, n.own, 0, n.blocks)
}

// indexEntry sends the hashes from hash up to a block of the directory.
type indexEntry struct{ hash, block uint32 }

func encodeDir(n *node) []byte {
	d, data := n.dir, make([]byte, int(n.blocks)*blockSize)
	block := func(i uint32) []byte { return data[int(i)*blockSize:][:blockSize] }
	dots := []dirent{{name: ".", node: n}, {name: "..", node: n.parent}}
	if d.leaves == nil {
		encodeDirents(data, append(dots, d.entries...))
		return data
	}
	index := make([]indexEntry, len(d.leaves))
	for i, leaf := range d.leaves {
		index[i] = indexEntry{leaf[0].hash, uint32(1 + i)}
		if i > 0 && d.leaves[i-1][len(d.leaves[i-1])-1].hash == leaf[0].hash {
			index[i].hash |= 1 // the hash continues from the leaf before
		}
		encodeDirents(block(index[i].block), leaf)
	}
	root := block(0)
	encodeDirents(root, dots)
	root[dotsSize+4] = hashHalfMD4 // hash_version
	root[dotsSize+5] = 8           // info_length
	if d.indexNodes() > 0 {
		root[dotsSize+6] = 1 // indirect_levels
		var upper []indexEntry
		for entries := range slices.Chunk(index, nodeFill) {
			e := indexEntry{entries[0].hash, uint32(1 + len(d.leaves) + len(upper))}
			le.PutUint16(block(e.block)[4:], blockSize) // an unused entry spans the block
			encodeIndex(block(e.block)[nodeOffset:], entries)
			upper = append(upper, e)
		}
		index = upper
	}
	encodeIndex(root[rootOffset:], index)
	return data
}

// encodeDirents fills a block. The last entry takes up what is left.
func encodeDirents(block []byte, entries []dirent) {
	for i, e := range entries {
		size := e.size()
		if i == len(entries)-1 {
			size = len(block)
		}
		le.PutUint32(block, e.node.ino)
		le.PutUint16(block[4:], uint16(size))
		block[6], block[7] = byte(len(e.name)), direntTypes[e.node.Type>>12]
		copy(block[8:], e.name)
		block = block[size:]
	}
}

// encodeIndex writes index entries. A limit and a count stand in for the first hash.
func encodeIndex(dst []byte, entries []indexEntry) {
	for i, e := range entries {
		le.PutUint32(dst[8*i:], e.hash)
		le.PutUint32(dst[8*i+4:], e.block)
	}
	le.PutUint16(dst, uint16(len(dst)/8))
	le.PutUint16(dst[2:], uint16(len(entries)))
}
