package sandboxtest

import (
	"context"
	"slices"

	"aenv/internal/cluster"
)

// CutOff keeps etcd, other nodes and clients from a node, whose tethered VMs stand still.
func (n *Node) CutOff() { n.locked(func() { n.cutOff = true }) }

// EndLease lets other nodes take running sandboxes from one that is dead or cut off.
func (n *Node) EndLease() { n.locked(func() { n.leased = false }) }

// Rejoin ends a CutOff.
func (p *Process) Rejoin(ctx context.Context) error {
	p.locked(func() { p.leased, p.rejoining = true, true })
	err := p.Sandboxes.CheckAll(ctx)
	p.locked(func() { p.rejoining, p.cutOff = false, err != nil })
	return err
}

// Route returns the process that has a sandbox, or nil. As a gateway does, it moves one whose node is away.
func (w *World) Route(ctx context.Context, id string) *Process {
	w.mu.Lock()
	claim, claimed := w.claims[id]
	at := slices.IndexFunc(w.nodes, func(n *Node) bool { return claimed && n.ID == claim.Node || !claimed && n.ID == id[len(id)-len(n.ID):] })
	p := w.nodes[max(0, at)].reachable()
	w.mu.Unlock()
	if p == nil && claim.Offer != nil {
		p, _ = w.move(ctx, id, claim)
	}
	return p
}

func (w *World) move(ctx context.Context, id string, claim cluster.Claim) (*Process, error) {
	p := w.pick(claim.Node)
	if p == nil {
		return nil, cluster.ErrNoNode
	} else if err := p.Sandboxes.Adopt(ctx, p.Peers, id, claim.Epoch); err != nil {
		return nil, err
	}
	return p, nil
}

func (w *World) pick(not string) *Process {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, i := range w.random.Perm(len(w.nodes)) {
		if p := w.nodes[i].reachable(); p != nil && p.ID != not {
			return p
		}
	}
	return nil
}

// Any returns a process that can be reached, or nil.
func (w *World) Any() *Process { return w.pick("") }

// ClaimWrites counts the writes to etcd for a sandbox.
func (w *World) ClaimWrites(id string) (count int) {
	w.locked(func() { count = w.writes[id] })
	return count
}

// etcd is the cluster, as one process reaches it.
type etcd struct{ *Process }

func (e etcd) call(ctx context.Context, do func() error) error {
	return e.slowly(ctx, func() error {
		if e.cutOff && !e.rejoining {
			return cluster.ErrUnavailable
		}
		return do()
	})
}

func (e etcd) Safe() bool { return e.Node.Process() != nil }

func (e etcd) read(ctx context.Context, id string) (claim *cluster.Claim, revision int, _ error) {
	err := e.call(ctx, func() error {
		if found, ok := e.claims[id]; ok {
			claim = &found
		}
		revision = e.writes[id]
		return nil
	})
	return claim, revision, err
}

func (e etcd) Claim(ctx context.Context, id string) (*cluster.Claim, error) {
	claim, _, err := e.read(ctx, id)
	return claim, err
}

func (e etcd) Change(ctx context.Context, id string, decide func(*cluster.Claim) (*cluster.Claim, error)) error {
	now, revision, err := e.read(ctx, id)
	if err != nil {
		return err
	}
	next, err := decide(now)
	if err != nil {
		return err
	}
	var outrun bool
	if err := e.call(ctx, func() error {
		holds := func(n *Node) bool { return n.ID == now.Node && n.leased }
		if outrun = e.writes[id] != revision; outrun {
			return nil
		} else if now != nil && now.Node != e.ID && now.Offer != nil && now.Offer.Running && slices.ContainsFunc(e.nodes, holds) {
			return cluster.ErrHeld
		}
		e.writes[id]++
		if delete(e.claims, id); next != nil {
			e.claims[id] = *next
		}
		if e.random.Float64() < e.lostShare {
			return cluster.ErrUnavailable
		}
		return nil
	}); !outrun {
		return err
	}
	return e.Change(ctx, id, decide)
}

func (e etcd) Place(context.Context, cluster.Wish) (*cluster.Member, error) {
	if e.pick(e.ID) == nil {
		return nil, cluster.ErrNoNode
	}
	return &cluster.Member{}, nil
}

func (e etcd) Move(ctx context.Context, id string, claim cluster.Claim) (*cluster.Member, error) {
	err := e.call(ctx, func() error { return nil })
	if err == nil {
		_, err = e.move(ctx, id, claim)
	}
	return &cluster.Member{}, err
}
