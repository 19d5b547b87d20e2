package ext4

import (
	"math"

	"aenv/blockdev/image/internal/tree"
)

const (
	rootInode    = 2
	journalInode = 8
	firstInode   = 11 // those below are reserved
	extraSize    = 32 // of the fields after an inode's first 128 bytes

	flagIndex   = 0x1000
	flagExtents = 0x80000

	// Times from 1901 to 2310 are kept. e2fsck takes some later ones for an old bug.
	minTime = math.MinInt32
	maxTime = 3<<32 + math.MinInt32 - 1
)

func encodeInode(dst []byte, n *node) {
	size, perm, links, flags := n.Size, n.Perm, n.links, uint32(0)
	blockMap := dst[0x28:][:inlineBytes]
	if n.hasExtents() {
		flags = flagExtents
		copy(blockMap, n.blockMap[:])
	}
	switch n.Type {
	case tree.Directory:
		size = int64(n.blocks) * blockSize
		if n.dir.leaves != nil {
			flags |= flagIndex
		}
		if links > maxLinks {
			links = 1 // uncounted
		}
	case tree.Symlink:
		size, perm = int64(len(n.Target)), 0o777
		if n.blocks == 0 {
			copy(blockMap, n.Target)
		}
	case tree.CharDevice, tree.BlockDevice:
		if n.Major < 256 && n.Minor < 256 {
			le.PutUint32(blockMap, n.Major<<8|n.Minor)
		} else {
			le.PutUint32(blockMap[4:], n.Minor&0xff|n.Major<<8|n.Minor>>8<<20)
		}
	}
	sectors := uint64(n.blocks+n.treeBlocks) * (blockSize / 512)
	if n.xattrBlock {
		sectors += blockSize / 512
	}
	le.PutUint16(dst[0x00:], uint16(n.Type)|perm) // i_mode
	le.PutUint16(dst[0x02:], uint16(n.UID))       // i_uid
	le.PutUint32(dst[0x04:], uint32(size))        // i_size_lo
	le.PutUint16(dst[0x18:], uint16(n.GID))       // i_gid
	le.PutUint16(dst[0x1a:], uint16(links))       // i_links_count
	le.PutUint32(dst[0x1c:], uint32(sectors))     // i_blocks_lo
	le.PutUint32(dst[0x20:], flags)               // i_flags
	le.PutUint32(dst[0x68:], n.xattrAt)           // i_file_acl_lo
	le.PutUint32(dst[0x6c:], uint32(size>>32))    // i_size_high
	le.PutUint16(dst[0x74:], uint16(sectors>>32)) // l_i_blocks_high
	le.PutUint16(dst[0x78:], uint16(n.UID>>16))   // l_i_uid_high
	le.PutUint16(dst[0x7a:], uint16(n.GID>>16))   // l_i_gid_high
	le.PutUint16(dst[0x80:], extraSize)           // i_extra_isize
	encodeTimes(dst, n.Sec, n.Nsec)
	encodeInodeXattrs(dst[128+extraSize:inodeSize], n)
}

// encodeTimes sets the times of access, change, modification and creation alike.
func encodeTimes(inode []byte, sec int64, nsec uint32) {
	sec = min(max(sec, minTime), maxTime)
	epoch := uint32((sec - int64(int32(sec))) >> 32)
	for _, at := range [][2]int{{0x08, 0x8c}, {0x0c, 0x84}, {0x10, 0x88}, {0x90, 0x94}} {
		le.PutUint32(inode[at[0]:], uint32(sec))
		le.PutUint32(inode[at[1]:], nsec<<2|epoch)
	}
}
