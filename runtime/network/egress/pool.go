package egress

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// refillDelay keeps the making of a replacement, which takes the kernel's global
// network lock, out of the way of the VM that is just starting. A pool that is
// half empty does not wait.
const refillDelay = 5 * time.Second

// pool keeps fresh links ready.
type pool struct {
	newLink   func() (*Link, error)
	ready     chan *Link
	taken     chan struct{}
	suspended atomic.Bool
}

func newPool(size int, newLink func() (*Link, error)) *pool {
	return &pool{newLink: newLink, ready: make(chan *Link, max(size, 0)), taken: make(chan struct{}, 1)}
}

// get makes a link if none is ready.
func (p *pool) get() (*Link, error) {
	defer p.wake()
	select {
	case l := <-p.ready:
		return l, nil
	default:
		return p.newLink()
	}
}

func (p *pool) wake() {
	select {
	case p.taken <- struct{}{}:
	default:
	}
}

func (p *pool) suspend(suspended bool) {
	if was := p.suspended.Swap(suspended); suspended {
		p.drain()
	} else if was {
		p.wake()
	}
}

func (p *pool) addOne() error {
	l, err := p.newLink()
	if err != nil {
		return err
	}
	select {
	case p.ready <- l:
		return nil
	default:
		return l.Close()
	}
}

func (p *pool) drain() {
	var closing sync.WaitGroup
	defer closing.Wait()
	for {
		select {
		case l := <-p.ready:
			closing.Go(func() { _ = l.Close() })
		default:
			return
		}
	}
}

func (p *pool) refill(ctx context.Context) {
	for {
		for len(p.ready) < cap(p.ready) && !p.suspended.Load() && ctx.Err() == nil {
			if p.addOne() != nil {
				break // get meets the same error and reports it.
			}
		}
		if !p.awaitNeed(ctx) {
			return
		}
	}
}

// awaitNeed returns true when it is time to refill, and false when ctx has ended.
func (p *pool) awaitNeed(ctx context.Context) bool {
	var quiet <-chan time.Time
	for {
		select {
		case <-p.taken:
			if len(p.ready) <= cap(p.ready)/2 {
				return true
			}
			quiet = time.After(refillDelay)
		case <-quiet:
			return true
		case <-ctx.Done():
			return false
		}
	}
}
