// Package ext4 generates the metadata of a writable, journalled ext4 file
// system whose file blocks map onto chunks that are already stored.
//
// The layout is a function of the tree and the size, and it is stable: a small
// change to the tree changes few chunks and extents. The walk of the tree is cut
// into segments, and the hash of a segment's first path chooses where its inodes
// and blocks go, so no segment's place depends on the sizes of those before it.
package ext4

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"aenv/blockdev/image/internal/tree"
	"aenv/repo"
)

// The sizes of volume that Build accepts.
const (
	MinSize = 16 << 20
	MaxSize = 8 << 40
)

const (
	blockSize   = 4096
	chunkBlocks = repo.MaxChunk / blockSize
)

var le = binary.LittleEndian

// Volume is a file system as sorted extents. What they leave out is zero.
type Volume struct {
	Size    int64
	Extents []repo.Extent
}

// CheckSize reports whether Build accepts a size.
func CheckSize(size int64) error {
	if size != 0 && (size < MinSize || size > MaxSize) {
		return fmt.Errorf("volume size %d is not between %d MiB and %d TiB", size, MinSize>>20, MaxSize>>40)
	}
	return nil
}

// Build lays out a tree in a volume of the given size, and stores the metadata.
// Size 0 chooses at least 10 GiB. It adds /lost+found to a tree that lacks it.
func Build(ctx context.Context, root *tree.Inode, size int64, store tree.Putter) (Volume, error) {
	if err := CheckSize(size); err != nil {
		return Volume{}, err
	}
	nodes, err := walk(root)
	if err != nil {
		return Volume{}, err
	}
	p := newPlan(nodes)
	if size == 0 {
		size = p.defaultSize()
	}
	b := &builder{plan: p, geometry: newGeometry(size, len(nodes), p.inodeArena), store: store}
	b.extents = make([]repo.Extent, 0, p.dataChunks+p.dataChunks/8)
	if err := b.place(); err != nil {
		return Volume{}, err
	}
	for _, s := range p.segments {
		if err := cmp.Or(ctx.Err(), b.writeSegment(s), b.err); err != nil {
			return Volume{}, err
		}
	}
	b.writeTables()
	slices.SortFunc(b.extents, func(x, y repo.Extent) int { return cmp.Compare(x.Offset, y.Offset) })
	return Volume{size, b.extents}, b.err
}

type builder struct {
	*plan
	geometry
	blocks  *space
	inodes  *space // numbered from 0, one less than the inode number
	journal *node

	store   tree.Putter
	extents []repo.Extent
	err     error // the first failure of the store; later writes do nothing
}

// put stores up to a chunk of metadata.
func (b *builder) put(data []byte) (chunk *repo.Chunk) {
	if b.err == nil {
		chunk, b.err = b.store.Put(data)
	}
	return chunk
}

// putAt stores up to a chunk of metadata at a block address.
func (b *builder) putAt(block uint32, data []byte) {
	b.extents = append(b.extents, repo.Extent{Offset: int64(block) * blockSize, Length: int64(len(data)), Chunk: b.put(data)})
}

// putIn stores up to a chunk of metadata in a claim, from the claim's block at.
func (b *builder) putIn(c *claim, at uint32, data []byte) {
	b.mapChunk(c, at, b.put(data), int64(len(data)))
}

// mapChunk shows a chunk in a claim, from the claim's block at.
func (b *builder) mapChunk(c *claim, at uint32, chunk *repo.Chunk, size int64) {
	for r := range c.slice(at, blocksFor(size)) {
		skip := int64(r.at-at) * blockSize
		b.extents = append(b.extents, repo.Extent{
			Offset: int64(r.start) * blockSize, Length: min(int64(r.n)*blockSize, size-skip), Chunk: chunk, Skip: skip,
		})
	}
}

// writeSegment writes the blocks of a segment's files: first all its small
// directories, symlinks and attributes, in shared chunks, and then the contents.
func (b *builder) writeSegment(s *segment) error {
	meta := make([]byte, 0, int(s.metaBlocks)*blockSize)
	next := s.metaBlocks
	for _, n := range s.nodes {
		if n.xattrBlock {
			n.xattrAt = s.blocks.address(blocksFor(int64(len(meta))))
			meta = append(meta, encodeXattrBlock(n)...)
		}
		var extents []run
		switch {
		case n.own != nil && n.Type == tree.Directory:
			extents = b.writeLargeDir(n)
		case n.own != nil:
			extents = b.mapFile(n, n.own, 0)
		case n.Type == tree.Regular:
			extents = b.mapFile(n, &s.blocks, next)
			next += n.blocks
		case n.blocks > 0:
			extents = appendExtents(nil, 0, &s.blocks, blocksFor(int64(len(meta))), n.blocks)
			meta = appendMetadata(meta, n)
		}
		if err := b.writeExtentTree(n, extents); err != nil {
			return err
		}
	}
	for at := uint32(0); at < s.metaBlocks; at += chunkBlocks {
		b.putIn(&s.blocks, at, meta[at*blockSize:min(at+chunkBlocks, s.metaBlocks)*blockSize])
	}
	return nil
}

// appendMetadata appends the blocks of a directory or a long symlink.
func appendMetadata(meta []byte, n *node) []byte {
	if n.Type == tree.Directory {
		return append(meta, encodeDir(n)...)
	}
	meta = append(meta, n.Target...)
	return append(meta, make([]byte, blockSize-len(n.Target))...)
}

// mapFile maps a file's chunks into a claim, from the claim's block at.
func (b *builder) mapFile(n *node, c *claim, at uint32) (extents []run) {
	for _, p := range n.Data {
		blocks := blocksFor(int64(p.Chunk.Size))
		b.mapChunk(c, at, p.Chunk, int64(p.Chunk.Size))
		extents = appendExtents(extents, uint32(p.Offset/blockSize), c, at, blocks)
		at += blocks
	}
	return extents
}

func blocksFor(bytes int64) uint32 { return uint32(ceilDiv(bytes, blockSize)) }

func ceilDiv[T int | int64 | uint32](a, b T) T { return (a + b - 1) / b }

func roundUp[T int | int64 | uint32](a, b T) T { return ceilDiv(a, b) * b }
