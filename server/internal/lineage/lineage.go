// Package lineage orders the tree of sandboxes, for a node and for a gateway.
package lineage

import (
	"cmp"
	"slices"

	"aenv/server/api"
	"aenv/server/internal/fault"
)

// Arrange lists nodes depth first, the older first. With an ID it keeps only the family
// of that sandbox: its first ancestor, all that descends from that, and its template.
func Arrange(nodes map[string]api.LineageNode, id string) ([]api.LineageNode, error) {
	children := map[string][]api.LineageNode{}
	for _, n := range nodes {
		children[n.Parent] = append(children[n.Parent], n)
	}
	left, sorted := children[""], []api.LineageNode{}
	if id != "" {
		top, known := nodes[id]
		if !known || top.Kind != api.SandboxNode {
			return nil, fault.New(fault.ErrNotFound, "sandbox %.64q was not found", id)
		}
		for i := 0; nodes[top.Parent].Parent != "" && i < len(nodes); i++ {
			top = nodes[top.Parent]
		}
		if left = []api.LineageNode{top}; top.Parent != "" {
			left, children[top.Parent] = []api.LineageNode{nodes[top.Parent]}, left
		}
	}
	newestFirst := func(a, b api.LineageNode) int { return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(b.ID, a.ID)) }
	for slices.SortFunc(left, newestFirst); len(left) > 0 && len(sorted) < len(nodes); {
		n := left[len(left)-1]
		slices.SortFunc(children[n.ID], newestFirst)
		left, sorted = append(left[:len(left)-1], children[n.ID]...), append(sorted, n)
	}
	return sorted, nil
}
