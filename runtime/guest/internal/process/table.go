package process

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"connectrpc.com/connect"

	pb "aenv/runtime/guest/internal/api/processpb"
)

// Connect can still report on this many ended commands, and give this much of the latest ones' output.
const remembered, rememberedOutput = 1024, 8 << 20

// table finds commands by PID or tag, the newest first.
type table struct {
	mu      sync.Mutex
	running []*process
	ended   []*process
	cost    int // of the output that those keep
}

func (t *table) add(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = append(t.running, p)
}

func (t *table) retire(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.config = nil
	t.running = slices.DeleteFunc(t.running, func(other *process) bool { return other == p })
	if len(t.ended) == remembered {
		t.cost -= t.ended[0].feed.forget()
		t.ended[0], t.ended = nil, t.ended[1:]
	}
	t.ended, t.cost = append(t.ended, p), t.cost+p.feed.cost()
	for i := 0; t.cost > rememberedOutput; i++ {
		t.cost -= t.ended[i].feed.forget()
	}
}

func (t *table) find(s *pb.Selector, orEnded bool) (*process, error) {
	if s.GetBy() == nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("process needs a pid or a tag"))
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p := newest(t.running, s)
	if p == nil && orEnded {
		p = newest(t.ended, s)
	}
	if p == nil {
		return nil, notFound(s)
	}
	return p, nil
}

func newest(list []*process, s *pb.Selector) *process {
	_, byTag := s.GetBy().(*pb.Selector_Tag)
	for _, p := range slices.Backward(list) {
		if byTag && p.tag != nil && *p.tag == s.GetTag() || !byTag && p.pid == int(s.GetPid()) {
			return p
		}
	}
	return nil
}

func notFound(s *pb.Selector) error {
	if _, byTag := s.GetBy().(*pb.Selector_Tag); byTag {
		return connect.NewError(connect.CodeNotFound, fmt.Errorf("process with tag %q not found", s.GetTag()))
	}
	return connect.NewError(connect.CodeNotFound, fmt.Errorf("process with pid %d not found", s.GetPid()))
}

func (t *table) list() []*pb.Listing_Item {
	t.mu.Lock()
	defer t.mu.Unlock()
	items := make([]*pb.Listing_Item, len(t.running))
	for i, p := range t.running {
		items[i] = &pb.Listing_Item{Config: p.config, Pid: uint32(p.pid), Tag: p.tag}
	}
	slices.SortFunc(items, func(a, b *pb.Listing_Item) int { return cmp.Compare(a.Pid, b.Pid) })
	return items
}
