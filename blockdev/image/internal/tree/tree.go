package tree

import (
	"errors"
	"fmt"
	"path"
	"strings"
)

// Tree is the result of stacking layers. No path in it refers to the host.
type Tree struct {
	Root   *Inode
	Budget Budget

	layer int32
}

// New returns a tree that holds only its root directory.
func New() *Tree {
	return &Tree{Root: &Inode{Type: Directory, Perm: 0o755}}
}

// Apply stacks a layer on the tree, and takes over its inodes. Whiteouts hide
// only lower layers, wherever they come among the entries.
func (t *Tree) Apply(entries []Entry) error {
	t.layer++
	lower := t.linkTargets(entries)
	if err := t.applyWhiteouts(entries); err != nil {
		return err
	}
	for _, e := range entries {
		if isMarker(e.Path) {
			continue
		}
		if err := t.add(e, lower); err != nil {
			return entryError(e.Path, err)
		}
	}
	return nil
}

// linkTargets finds the files of lower layers that hard links refer to, before
// whiteouts take their names away.
func (t *Tree) linkTargets(entries []Entry) map[string]*Inode {
	targets := map[string]*Inode{}
	for _, e := range entries {
		if e.Type == HardLink {
			if n := t.lookup(e.Target); n != nil {
				targets[e.Target] = n
			}
		}
	}
	return targets
}

func (t *Tree) add(e Entry, lower map[string]*Inode) error {
	n := e.Inode
	if e.Path == "" {
		if n.Type != Directory {
			return errors.New("the root must be a directory")
		}
		n.Children, t.Root = t.Root.Children, n
		return nil
	}
	if n.Type == HardLink {
		var err error
		if n, err = t.link(n, lower); err != nil {
			return err
		}
	}
	parent, name := path.Split(e.Path)
	dir, err := t.resolve(parent, true)
	if err != nil {
		return err
	}
	if old := dir.Children[name]; old != nil && old.Type == Directory && n.Type == Directory {
		n.Children = old.Children
	}
	return t.attach(dir, name, n)
}

// link returns the inode that a hard link refers to, with the link's owner, mode and time.
func (t *Tree) link(l *Inode, lower map[string]*Inode) (*Inode, error) {
	n := t.lookup(l.Target)
	if n == nil {
		n = lower[l.Target]
	}
	switch {
	case n == nil:
		return nil, fmt.Errorf("hard link to %.200q, which does not exist", "/"+l.Target)
	case n.Type == Directory:
		return nil, fmt.Errorf("hard link to the directory %.200q", "/"+l.Target)
	}
	n.Shared = true
	n.Perm, n.UID, n.GID, n.Sec, n.Nsec = l.Perm, l.UID, l.GID, l.Sec, l.Nsec
	if len(l.Xattrs) > 0 {
		n.Xattrs = l.Xattrs
	}
	return n, nil
}

func (t *Tree) attach(dir *Inode, name string, n *Inode) error {
	if len(name) > MaxName {
		return fmt.Errorf("a name exceeds the limit of %d bytes", MaxName)
	}
	if dir.Children == nil {
		dir.Children = map[string]*Inode{}
	}
	n.layer = t.layer
	dir.Children[strings.Clone(name)] = n
	return nil
}

// lookup returns the inode at p, or nil. It follows every symlink but a final one.
func (t *Tree) lookup(p string) *Inode {
	if p == "" {
		return t.Root
	}
	parent, name := path.Split(p)
	if dir, _ := t.resolve(parent, false); dir != nil {
		return dir.Children[name]
	}
	return nil
}

// resolve returns the directory at p as a process confined to the root would
// find it. It creates what is missing if asked to, and otherwise returns nil.
func (t *Tree) resolve(p string, create bool) (*Inode, error) {
	dirs := append(make([]*Inode, 0, 16), t.Root)
	for followed := 0; p != ""; {
		var name string
		name, p, _ = strings.Cut(p, "/")
		dir := dirs[len(dirs)-1]
		switch n := dir.Children[name]; {
		case name == "" || name == ".":
		case name == "..":
			dirs = dirs[:max(1, len(dirs)-1)]
		case n != nil && n.Type == Directory:
			dirs = append(dirs, n)
		case n != nil && n.Type == Symlink:
			if followed++; followed > MaxSymlinks {
				return nil, fmt.Errorf("symlink loop at %q, or more than the limit of %d symlinks", name, MaxSymlinks)
			}
			if err := t.Budget.addMetadata(len(n.Target)); err != nil {
				return nil, err
			}
			if n.Target[0] == '/' {
				dirs = dirs[:1]
			}
			p = n.Target + "/" + p
		case !create:
			return nil, nil
		case n != nil && n.layer == t.layer:
			return nil, fmt.Errorf("%q is not a directory", name)
		default:
			n = &Inode{Type: Directory, Perm: 0o755}
			if err := errors.Join(t.Budget.addInode(), t.attach(dir, name, n)); err != nil {
				return nil, err
			}
			dirs = append(dirs, n)
		}
		if len(dirs) > MaxDepth {
			return nil, fmt.Errorf("path exceeds the depth limit of %d", MaxDepth)
		}
	}
	return dirs[len(dirs)-1], nil
}
