package cluster

import (
	"slices"
	"sync"
	"time"
)

const (
	// startBytes is what a start is expected to take of a node's memory.
	startBytes = 128 << 20
	// unseenFor is how long a placement may be missing from its node's report.
	unseenFor = 2 * reportPeriod

	// A node's score is its share of free memory, with these added.
	cachedBonus   = 0.25
	identityBonus = 2
	queuePenalty  = -0.1 // for each start that it has for each of its CPUs
)

// Wish asks for a place.
type Wish struct {
	Template string `json:"template,omitempty"`
	// Identity is that of the nodes which are sure to restore it, if that is known.
	Identity string `json:"identity,omitempty"`
	// Not are nodes, and Unfit identities, that have refused it.
	Not   []string `json:"not,omitempty"`
	Unfit []string `json:"unfit,omitempty"`
	Count int      `json:"count,omitempty"` // of sandboxes; zero is one
}

// Placer chooses nodes. Its methods may run concurrently.
type Placer struct {
	view *View

	mu     sync.Mutex
	placed map[string][]time.Time // lately, by node
}

// NewPlacer returns one that goes by the view.
func NewPlacer(view *View) *Placer { return &Placer{view: view, placed: map[string][]time.Time{}} }

// Place returns the best node, or nil if none is left, and counts the sandboxes against it.
func (p *Placer) Place(w Wish) *Node { return p.among(p.view.Nodes(), w, time.Now()) }

func (p *Placer) among(nodes []*Node, w Wish, now time.Time) (best *Node) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var top float64
	for _, n := range nodes {
		if n.Draining || slices.Contains(w.Not, n.ID) || slices.Contains(w.Unfit, n.Identity) {
			continue
		}
		unseen := p.unseen(n.ID, now)
		score := float64(n.FreeMemory-int64(unseen)*startBytes)/float64(max(1, n.TotalMemory)) + queuePenalty*float64(n.Starting+unseen)/float64(max(1, n.CPUs))
		if n.Identity == w.Identity {
			score += identityBonus
		}
		// Looking for the template costs more than all the rest.
		if (best == nil || score+cachedBonus > top) && slices.Contains(n.Templates, w.Template) {
			score += cachedBonus
		}
		if best == nil || score > top {
			best, top = n, score
		}
	}
	for i := 0; best != nil && i < max(1, w.Count); i++ {
		p.placed[best.ID] = append(p.placed[best.ID], now)
	}
	return best
}

// unseen needs mu.
func (p *Placer) unseen(node string, now time.Time) int {
	times := p.placed[node]
	if len(times) == 0 || now.Sub(times[0]) < unseenFor {
		return len(times)
	}
	for len(times) > 0 && now.Sub(times[0]) >= unseenFor {
		times = times[1:]
	}
	if p.placed[node] = times; len(times) == 0 {
		delete(p.placed, node)
	}
	return len(times)
}
