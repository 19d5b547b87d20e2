package ext4

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"aenv/blockdev/image/internal/tree"
)

// Attributes lie at the end of the inode or in one block, both laid out as
//
//	header | entries | 4 zero bytes | free | values
const (
	xattrMagic      = 0xea020000
	xattrEntrySize  = 16
	xattrHeaderSize = 32 // in a block; 4 in an inode
	inodeXattrRoom  = inodeSize - 128 - extraSize - 4 - 4
	blockXattrRoom  = blockSize - xattrHeaderSize - 4
)

var xattrIndexes = map[string]byte{"user": 1, tree.AccessACL: 2, tree.DefaultACL: 3, "trusted": 4, "security": 6}

// xattr is an attribute as ext4 stores it, with an index for the start of its name.
type xattr struct {
	index       byte
	name, value string
}

func (x xattr) size() int { return xattrEntrySize + roundUp(len(x.name), 4) + roundUp(len(x.value), 4) }

// splitXattrs divides a file's attributes between its inode and a block.
func splitXattrs(n *tree.Inode) (inside, outside []xattr, err error) {
	inodeRoom, blockRoom := inodeXattrRoom, blockXattrRoom
	for _, given := range n.Xattrs {
		x, err := convertXattr(n, given)
		switch {
		case err != nil:
			return nil, nil, fmt.Errorf("extended attribute %.100q: %w", given.Name, err)
		case x.index == 0:
		case x.size() <= inodeRoom:
			inside, inodeRoom = append(inside, x), inodeRoom-x.size()
		default:
			outside, blockRoom = append(outside, x), blockRoom-x.size()
		}
	}
	if blockRoom < 0 {
		return nil, nil, fmt.Errorf("extended attributes exceed the limit of one %d-byte block", blockSize)
	}
	return inside, outside, nil
}

// convertXattr returns the zero xattr for one that a container would not see.
func convertXattr(n *tree.Inode, x tree.Xattr) (xattr, error) {
	if x.Name == tree.AccessACL || x.Name == tree.DefaultACL {
		return convertACL(n, x)
	}
	namespace, name, _ := strings.Cut(x.Name, ".")
	switch {
	case len(x.Name) > tree.MaxName || strings.Contains(name, "\x00"):
		return xattr{}, fmt.Errorf("name has a NUL byte or exceeds the limit of %d bytes", tree.MaxName)
	case name == "", strings.HasPrefix(x.Name, "trusted.overlay."),
		namespace == "user" && n.Type != tree.Regular && n.Type != tree.Directory:
		return xattr{}, nil
	}
	return xattr{xattrIndexes[namespace], name, x.Value}, nil
}

// convertACL gives what setting the ACL and then the mode would leave on disk.
func convertACL(n *tree.Inode, x tree.Xattr) (xattr, error) {
	acl, err := tree.ParseACL(x.Value)
	access := x.Name == tree.AccessACL
	if len(acl) == 0 || n.Type == tree.Symlink || access && len(acl) == 3 || !access && n.Type != tree.Directory {
		return xattr{}, err
	}
	value := le.AppendUint32(nil, 1) // version
	for _, e := range acl {
		switch {
		case access && e.Tag == tree.ACLOwner:
			e.Perm = n.Perm >> 6 & 7
		case access && e.Tag == tree.ACLMask:
			e.Perm = n.Perm >> 3 & 7
		case access && e.Tag == tree.ACLOther:
			e.Perm = n.Perm & 7
		}
		value = le.AppendUint16(le.AppendUint16(value, e.Tag), e.Perm)
		if e.Tag == tree.ACLUser || e.Tag == tree.ACLGroup {
			value = le.AppendUint32(value, e.ID)
		}
	}
	return xattr{index: xattrIndexes[x.Name], value: string(value)}, nil
}

func encodeInodeXattrs(dst []byte, n *node) {
	if inside, _, _ := splitXattrs(n.Inode); len(inside) > 0 { // measure has reported any error
		le.PutUint32(dst, xattrMagic)
		encodeXattrs(dst[4:], 0, inside)
	}
}

func encodeXattrBlock(n *node) []byte {
	_, outside, _ := splitXattrs(n.Inode) // measure has reported any error
	block := make([]byte, blockSize)
	hash := encodeXattrs(block, xattrHeaderSize, outside)
	le.PutUint32(block[0:], xattrMagic) // h_magic
	le.PutUint32(block[4:], 1)          // h_refcount
	le.PutUint32(block[8:], 1)          // h_blocks
	le.PutUint32(block[12:], hash)      // h_hash
	return block
}

// encodeXattrs writes entries from dst[at:], in the order that the kernel
// searches them, and values from the end. It returns the hash of them all.
func encodeXattrs(dst []byte, at int, xattrs []xattr) (all uint32) {
	slices.SortFunc(xattrs, func(a, b xattr) int {
		return cmp.Or(cmp.Compare(a.index, b.index), cmp.Compare(len(a.name), len(b.name)), strings.Compare(a.name, b.name))
	})
	end := len(dst)
	for _, x := range xattrs {
		start := end - roundUp(len(x.value), 4)
		copy(dst[start:], x.value)
		var hash uint32
		for i := range len(x.name) {
			hash = bits.RotateLeft32(hash, 5) ^ uint32(x.name[i])
		}
		for i := start; i < end; i += 4 {
			hash = bits.RotateLeft32(hash, 16) ^ le.Uint32(dst[i:])
		}
		e := dst[at:]
		e[0], e[1] = byte(len(x.name)), x.index
		le.PutUint16(e[2:], uint16(start))        // e_value_offs
		le.PutUint32(e[8:], uint32(len(x.value))) // e_value_size
		le.PutUint32(e[12:], hash)                // e_hash
		copy(e[xattrEntrySize:], x.name)
		at, end = at+xattrEntrySize+roundUp(len(x.name), 4), start
		all = bits.RotateLeft32(all, 16) ^ hash
	}
	return all
}
