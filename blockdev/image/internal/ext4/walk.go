package ext4

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"aenv/blockdev/image/internal/cut"
	"aenv/blockdev/image/internal/tree"
)

const (
	maxLinks    = 65000
	inlineBytes = 60 // of an inode's block map, which also holds a short symlink
)

// node is an inode of the file system.
type node struct {
	*tree.Inode
	name    string // its first
	parent  *node
	key     uint64 // the hash of its first path
	dir     *directory
	own     *claim // its blocks, if they are too many to share a segment's
	links   uint32
	segment uint32
	blocks  uint32 // of content

	ino        uint32
	treeBlocks uint32 // of its extent tree
	xattrAt    uint32
	xattrBlock bool
	blockMap   [inlineBytes]byte
}

func (n *node) path() string {
	if n.parent == n {
		return ""
	}
	return n.parent.path() + "/" + n.name
}

type walker struct {
	nodes  []*node
	shared map[*tree.Inode]*node
}

// walk lists a tree's inodes: each directory, then its files, then its
// subdirectories. Names go in the order of their index hashes, which is the
// order of readdir, and keeps a segment's entries together in a huge directory.
func walk(root *tree.Inode) ([]*node, error) {
	if root.Children == nil {
		root.Children = map[string]*tree.Inode{}
	}
	if root.Children["lost+found"] == nil {
		root.Children["lost+found"] = &tree.Inode{Type: tree.Directory, Perm: 0o700}
	}
	w := walker{shared: map[*tree.Inode]*node{}}
	top := &node{Inode: root}
	top.parent = top
	w.visit(top)
	for _, n := range w.nodes {
		if err := n.measure(); err != nil {
			return nil, fmt.Errorf("file %.200q: %w", cmp.Or(n.path(), "/"), err)
		}
	}
	return w.nodes, nil
}

func (w *walker) visit(n *node) {
	w.nodes = append(w.nodes, n)
	entries := make([]dirent, 0, len(n.Children))
	for name := range n.Children {
		entries = append(entries, dirent{name: name, hash: nameHash(name)})
	}
	slices.SortFunc(entries, func(a, b dirent) int {
		if a.hash == b.hash {
			return strings.Compare(a.name, b.name)
		}
		return cmp.Compare(a.hash, b.hash)
	})
	n.dir, n.links = &directory{entries: entries}, 2
	for i := range entries {
		entries[i].node = w.child(n, entries[i].name)
	}
	for _, e := range entries {
		if e.node.Type == tree.Directory {
			n.links++
			w.visit(e.node)
		}
	}
}

func (w *walker) child(parent *node, name string) *node {
	inode := parent.Children[name]
	n := w.shared[inode]
	if n == nil {
		n = &node{Inode: inode, name: name, parent: parent, key: cut.Hash(parent.key, name)}
		if inode.Shared {
			w.shared[inode] = n
		}
		if inode.Type != tree.Directory {
			w.nodes = append(w.nodes, n)
		}
	}
	n.links++
	return n
}

// measure works out how many blocks a node needs, and whether ext4 can hold it.
func (n *node) measure() error {
	if n.Type != tree.Directory && n.links > maxLinks {
		return fmt.Errorf("%d hard links exceed ext4's limit of %d", n.links, maxLinks)
	}
	_, outside, err := splitXattrs(n.Inode)
	if err != nil {
		return err
	}
	n.xattrBlock = len(outside) > 0
	switch n.Type {
	case tree.Directory:
		n.blocks, err = n.dir.layOut()
	case tree.Symlink:
		if len(n.Target) >= inlineBytes {
			n.blocks = 1
		}
	case tree.Regular:
		for _, p := range n.Data {
			n.blocks += blocksFor(int64(p.Chunk.Size))
		}
	}
	return err
}
