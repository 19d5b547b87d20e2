package ext4

import (
	"cmp"
	"fmt"
	"slices"

	"aenv/blockdev/image/internal/cut"
	"aenv/blockdev/image/internal/tree"
)

const (
	segmentInodes   = 256      // one chunk of the inode table
	largeFileBlocks = 256      // a larger file has blocks of its own
	hubInodes       = 8192     // the start of the inode table is kept for hubs
	arenaFactor     = 3        // slots are chosen among this many times what is needed
	minBlockArena   = 1 << 19  // 2 GiB
	minInodeArena   = 1 << 16  // the inodes of 1 GiB
	minDefaultSize  = 10 << 30 // bytes
	defaultHeadroom = 2 << 30  // bytes beyond the arena
)

// segment is a stretch of the walk whose inodes and blocks lie together.
type segment struct {
	nodes          []*node
	inodes, blocks claim
	metaBlocks     uint32 // the first of its blocks, which hold no file contents
}

// plan is the part of a layout that does not depend on the size of the volume.
type plan struct {
	nodes       []*node
	segments    []*segment
	blockClaims []*claim
	dataChunks  int

	// Segments are scattered over an arena at the start of the volume, so that
	// the rest stays free in one piece.
	blockArena, inodeArena int64
}

func newPlan(nodes []*node) *plan {
	p := &plan{nodes: nodes}
	before := make([]int64, len(nodes)+1) // the blocks that nodes[:i] need of their segments
	for i, n := range nodes {
		if n.blocks > largeFileBlocks || n.Type == tree.Directory && n.blocks > chunkBlocks {
			n.own = &claim{key: cut.Hash(n.key, "/"), n: n.blocks}
			p.blockClaims = append(p.blockClaims, n.own)
		}
		meta, data := n.segmentBlocks()
		before[i+1] = before[i] + int64(meta+data)
	}
	fits := func(lo, hi int) bool { return hi-lo <= segmentInodes && before[hi]-before[lo] <= maxSlot }
	for lo, hi := range cut.Ranges(len(nodes), func(i int) uint64 { return nodes[i].key }, fits) {
		p.addSegment(nodes[lo:hi])
	}
	for _, c := range p.blockClaims {
		p.blockArena += arenaFactor * slotsFor(c.n)
	}
	p.blockArena = max(p.blockArena, minBlockArena)
	p.inodeArena = max(p.inodeArena+hubInodes, minInodeArena)
	return p
}

func (p *plan) addSegment(nodes []*node) {
	key := nodes[0].key
	s := &segment{nodes: nodes, inodes: claim{key: key}, blocks: claim{key: key}}
	for _, n := range nodes {
		meta, data := n.segmentBlocks()
		p.dataChunks += len(n.Data)
		s.metaBlocks += meta
		s.blocks.n += meta + data
		n.segment = uint32(len(p.segments))
	}
	p.segments = append(p.segments, s)
	p.blockClaims = append(p.blockClaims, &s.blocks)
	p.inodeArena += arenaFactor * slotsFor(uint32(len(nodes)))
}

// segmentBlocks returns the blocks that a node takes from its segment.
func (n *node) segmentBlocks() (meta, data uint32) {
	if n.xattrBlock {
		meta = 1
	}
	switch {
	case n.own != nil:
		return meta, 0
	case n.Type == tree.Regular:
		return meta, n.blocks
	}
	return meta + n.blocks, 0
}

// defaultSize is a whole number of GiB that holds both arenas.
func (p *plan) defaultSize() int64 {
	need := max(p.blockArena*blockSize+defaultHeadroom, p.inodeArena*bytesPerInode)
	return min(max(roundUp(need, 1<<30), minDefaultSize), MaxSize)
}

// place gives every node its inode number and every claim its blocks.
func (b *builder) place() error {
	b.inodes = newSpace(b.groups*b.groupInodes, b.inodeArena)
	b.blocks = newSpace(b.totalBlocks, b.blockArena)
	b.inodes.take(0, firstInode-1)
	b.takeFixedBlocks()
	if !b.placeInodes() || !b.placeJournal() || !b.blocks.place(b.blockClaims...) {
		return b.errFull()
	}
	return nil
}

func (b *builder) errFull() error {
	var blocks int64
	for _, c := range b.blockClaims {
		blocks += int64(c.n)
	}
	return fmt.Errorf("%d files taking %d MiB do not fit in a volume of %d MiB: choose a larger size, or none",
		len(b.nodes), ceilDiv(blocks*blockSize, 1<<20), int64(b.totalBlocks)*blockSize>>20)
}

func (b *builder) placeInodes() bool {
	b.nodes[0].ino = rootInode
	b.placeHubs()
	claims := make([]*claim, len(b.segments))
	for i, s := range b.segments {
		for _, n := range s.nodes {
			if n.ino == 0 {
				s.inodes.n++
			}
		}
		claims[i] = &s.inodes
	}
	if !b.inodes.place(claims...) {
		return false
	}
	for _, s := range b.segments {
		// Directories come first, so that a new file renumbers none of them.
		var next uint32
		for _, dirs := range []bool{true, false} {
			for _, n := range s.nodes {
				if n.ino == 0 && (n.dir != nil) == dirs {
					n.ino = s.inodes.address(next) + 1
					next++
				}
			}
		}
	}
	return true
}

// placeHubs numbers each directory that has subdirectories in other segments by
// its own path. Their ".." entries then stay as they are when its segment changes.
// The largest choose first; a hub that finds no slot stays in its segment.
func (b *builder) placeHubs() {
	var hubs []*node
	for _, n := range b.nodes[1:] {
		if n.dir != nil && slices.ContainsFunc(n.dir.entries, func(e dirent) bool {
			return e.node.dir != nil && e.node.segment != n.segment
		}) {
			hubs = append(hubs, n)
		}
	}
	slices.SortStableFunc(hubs, func(x, y *node) int {
		return cmp.Or(cmp.Compare(slotsFor(y.links), slotsFor(x.links)), cmp.Compare(x.key, y.key))
	})
	zone := min(hubInodes, b.inodes.size/8)
	for _, n := range hubs {
		for try := 0; try < 12 && n.ino == 0; try++ {
			slot := uint32(cut.Mix(n.key, uint64(try)) % uint64(min(segmentInodes<<try, zone)))
			if b.inodes.used.isClear(slot, 1) {
				b.inodes.take(slot, 1)
				n.ino = slot + 1
			}
		}
	}
	b.inodes.reserved.set(0, zone)
}
