package ext4

import (
	"math/bits"
	"slices"
)

const (
	volumeUUID   = "\xae\x17\x5c\x02\x6b\x3e\x4d\x91\x8a\x40\xc7\x25\xf3\x68\x0e\xb9"
	creationTime = 1577836800 // 2020-01-01
	superSize    = 1024

	// There is no metadata_csum, as the repository verifies every byte.
	compatFeatures   = 0x4 | 0x8 | 0x20                     // has_journal, ext_attr, dir_index
	incompatFeatures = 0x2 | 0x40 | 0x200                   // filetype, extent, flex_bg
	roCompatFeatures = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40 // sparse_super, large_file, huge_file, uninit_bg, dir_nlink, extra_isize
)

// writeSuper writes a group's copy of the superblock and the descriptors.
func (b *builder) writeSuper(group uint32, uses []groupUse, descriptors []byte) {
	at, super := group*groupBlocks, b.encodeSuper(group, uses)
	if group == 0 {
		super = append(make([]byte, superSize), super...)
	}
	b.putAt(at, super)
	for part := range slices.Chunk(descriptors, descriptorChunk) {
		b.putAt(at+1, part)
		at += descriptorChunk / blockSize
	}
}

func (b *builder) encodeSuper(group uint32, uses []groupUse) []byte {
	var freeBlocks, freeInodes, clean uint32
	for _, use := range uses {
		freeBlocks += use.freeBlocks
		freeInodes += use.freeInodes
	}
	if group == 0 {
		clean = 1
	}
	s := make([]byte, superSize)
	le.PutUint32(s[0x00:], b.inodes.size)                 // s_inodes_count
	le.PutUint32(s[0x04:], b.totalBlocks)                 // s_blocks_count_lo
	le.PutUint32(s[0x0c:], freeBlocks)                    // s_free_blocks_count_lo
	le.PutUint32(s[0x10:], freeInodes)                    // s_free_inodes_count
	le.PutUint32(s[0x18:], 2)                             // s_log_block_size
	le.PutUint32(s[0x1c:], 2)                             // s_log_cluster_size
	le.PutUint32(s[0x20:], groupBlocks)                   // s_blocks_per_group
	le.PutUint32(s[0x24:], groupBlocks)                   // s_clusters_per_group
	le.PutUint32(s[0x28:], b.groupInodes)                 // s_inodes_per_group
	le.PutUint32(s[0x30:], creationTime)                  // s_wtime
	le.PutUint16(s[0x36:], 0xffff)                        // s_max_mnt_count: never
	le.PutUint16(s[0x38:], 0xef53)                        // s_magic
	le.PutUint16(s[0x3a:], uint16(clean))                 // s_state
	le.PutUint16(s[0x3c:], 1)                             // s_errors: continue
	le.PutUint32(s[0x40:], creationTime)                  // s_lastcheck
	le.PutUint32(s[0x4c:], 1)                             // s_rev_level
	le.PutUint32(s[0x54:], firstInode)                    // s_first_ino
	le.PutUint16(s[0x58:], inodeSize)                     // s_inode_size
	le.PutUint16(s[0x5a:], uint16(group))                 // s_block_group_nr
	le.PutUint32(s[0x5c:], compatFeatures)                // s_feature_compat
	le.PutUint32(s[0x60:], incompatFeatures)              // s_feature_incompat
	le.PutUint32(s[0x64:], roCompatFeatures)              // s_feature_ro_compat
	copy(s[0x68:], volumeUUID)                            // s_uuid
	le.PutUint32(s[0xe0:], journalInode)                  // s_journal_inum
	s[0xfc] = hashHalfMD4                                 // s_def_hash_version
	s[0xfd] = 1                                           // s_jnl_backup_type: a block map
	le.PutUint32(s[0x100:], 0x4|0x8)                      // s_default_mount_opts: user_xattr, acl
	le.PutUint32(s[0x108:], creationTime)                 // s_mkfs_time
	copy(s[0x10c:], b.journal.blockMap[:])                // s_jnl_blocks
	le.PutUint32(s[0x14c:], uint32(b.journal.Size))       // its last word
	le.PutUint16(s[0x15c:], extraSize)                    // s_min_extra_isize
	le.PutUint16(s[0x15e:], extraSize)                    // s_want_extra_isize
	le.PutUint32(s[0x160:], 2)                            // s_flags: hash names as unsigned
	s[0x174] = byte(bits.TrailingZeros32(b.flexGroups())) // s_log_groups_per_flex
	for i, word := range hashSeed {
		le.PutUint32(s[0xec+4*i:], word) // s_hash_seed
	}
	return s
}
