package ext4

import (
	"encoding/binary"

	"aenv/blockdev/image/internal/tree"
)

// placeJournal makes an empty journal of 4 to 64 MiB, in the first free run that holds it.
func (b *builder) placeJournal() bool {
	blocks := uint32(1024)
	for blocks < groupBlocks/2 && blocks*128 <= b.totalBlocks {
		blocks *= 2
	}
	for start := uint32(0); start+blocks <= b.totalBlocks; start += chunkBlocks {
		if start%groupBlocks+blocks > groupBlocks || !b.blocks.used.isClear(start, blocks) {
			continue
		}
		b.blocks.take(start, blocks)
		b.journal = &node{
			Inode: &tree.Inode{Type: tree.Regular, Perm: 0o600, Size: int64(blocks) * blockSize, Sec: creationTime},
			ino:   journalInode, links: 1, blocks: blocks,
		}
		encodeExtentNode(b.journal.blockMap[:], 0, []run{{0, start, blocks}})
		b.putAt(start, journalSuperblock(blocks))
		return true
	}
	return false
}

func journalSuperblock(blocks uint32) []byte {
	s, be := make([]byte, 1024), binary.BigEndian
	be.PutUint32(s[0x00:], 0xc03b3998) // h_magic
	be.PutUint32(s[0x04:], 4)          // h_blocktype: superblock, version 2
	be.PutUint32(s[0x0c:], blockSize)  // s_blocksize
	be.PutUint32(s[0x10:], blocks)     // s_maxlen
	be.PutUint32(s[0x14:], 1)          // s_first
	be.PutUint32(s[0x18:], 1)          // s_sequence
	copy(s[0x30:], volumeUUID)         // s_uuid
	be.PutUint32(s[0x40:], 1)          // s_nr_users
	return s
}
