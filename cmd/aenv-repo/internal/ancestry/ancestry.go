// Package ancestry arranges a repository's manifests by their parents.
package ancestry

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/repo"
)

// requests bounds the manifests that are read at once.
const requests = 16

// Kind says what a manifest holds, or why that is unknown.
type Kind string

// The kinds of manifest.
const (
	Image    Kind = "image"    // a disk
	Snapshot Kind = "snapshot" // a captured machine
	Gone     Kind = "gone"
	Damaged  Kind = "damaged"
)

// Node is one manifest.
type Node struct {
	Manifest repo.Digest `json:"manifest"`
	Parent   repo.Digest `json:"parent,omitzero"`
	Kind     Kind        `json:"kind"`
	Names    []string    `json:"names"`
	// Time is when the oldest of its names was set. A manifest holds no time itself.
	Time     time.Time `json:"time,omitzero"`
	Depth    int       `json:"depth"`
	Children []*Node   `json:"-"` // oldest first
}

// Tree holds the named manifests and their ancestors.
type Tree struct {
	Roots []*Node
	// Unreadable is the first name or manifest that was damaged, if any.
	Unreadable error

	nodes map[repo.Digest]*Node
}

// Load reads the whole tree. Unless focus is zero, it keeps only that manifest,
// its ancestors and its descendants.
func Load(ctx context.Context, r *repo.Repo, focus repo.Digest) (*Tree, error) {
	t := &Tree{nodes: map[repo.Digest]*Node{}}
	unread := t.add(nil, focus)
	for ref, err := range r.Names(ctx, "", "") {
		if err != nil && ref.Name == "" {
			return nil, err
		} else if err != nil {
			t.Unreadable = cmp.Or(t.Unreadable, fmt.Errorf("cannot read %s: %w", ref.Name, err))
			continue
		}
		unread = t.add(unread, ref.Manifest)
		n := t.nodes[ref.Manifest]
		if n.Names = append(n.Names, ref.Name); n.Time.IsZero() || ref.Time.Before(n.Time) {
			n.Time = ref.Time
		}
	}
	for len(unread) > 0 {
		if err := t.read(ctx, r, unread); err != nil {
			return nil, err
		}
		var parents []*Node
		for _, n := range unread {
			parents = t.add(parents, n.Parent)
		}
		unread = parents
	}
	t.link(focus)
	return t, nil
}

// add appends a node for d to unread, if d is new.
func (t *Tree) add(unread []*Node, d repo.Digest) []*Node {
	if d.IsZero() || t.nodes[d] != nil {
		return unread
	}
	t.nodes[d] = &Node{Manifest: d, Names: []string{}}
	return append(unread, t.nodes[d])
}

func (t *Tree) read(ctx context.Context, r *repo.Repo, nodes []*Node) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requests)
	damage := make([]error, len(nodes))
	for i, n := range nodes {
		group.Go(func() error {
			m, err := r.Manifest(ctx, n.Manifest)
			switch {
			case errors.Is(err, repo.ErrNotFound):
				n.Kind = Gone
			case errors.Is(err, repo.ErrCorrupt):
				n.Kind, damage[i] = Damaged, err
			case err != nil:
				return err
			case m.Machine == nil:
				n.Kind, n.Parent = Image, m.Parent
			default:
				n.Kind, n.Parent = Snapshot, m.Parent
			}
			return nil
		})
	}
	err := group.Wait()
	t.Unreadable = cmp.Or(t.Unreadable, cmp.Or(damage...))
	return err
}

func (t *Tree) link(focus repo.Digest) {
	for _, n := range t.nodes {
		if parent := t.nodes[n.Parent]; parent != nil {
			parent.Children = append(parent.Children, n)
		} else {
			t.Roots = append(t.Roots, n)
		}
	}
	for n := t.nodes[focus]; n != nil; n = t.nodes[n.Parent] {
		if t.Roots = []*Node{n}; !n.Parent.IsZero() {
			t.nodes[n.Parent].Children = t.Roots
		}
	}
	arrange(t.Roots, 0)
}

// arrange sorts siblings by the first time known of each or of its descendants,
// and returns the first of those times.
func arrange(nodes []*Node, depth int) (first time.Time) {
	times := make(map[*Node]time.Time, len(nodes))
	for _, n := range nodes {
		n.Depth = depth
		times[n] = cmp.Or(n.Time, arrange(n.Children, depth+1))
	}
	slices.SortFunc(nodes, func(a, b *Node) int {
		return cmp.Or(times[a].Compare(times[b]), bytes.Compare(a.Manifest[:], b.Manifest[:]))
	})
	if len(nodes) > 0 {
		first = times[nodes[0]]
	}
	return first
}

// Flatten lists the nodes, each followed by its descendants.
func (t *Tree) Flatten() []*Node { return flatten([]*Node{}, t.Roots) }

func flatten(out, nodes []*Node) []*Node {
	for _, n := range nodes {
		out = flatten(append(out, n), n.Children)
	}
	return out
}
