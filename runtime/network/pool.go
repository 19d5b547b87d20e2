package network

import (
	"context"
	"time"
)

// refillDelay keeps the making of a replacement, which takes the kernel's global
// network lock, out of the way of the VM that is just starting. A pool that is
// half empty does not wait.
const refillDelay = 5 * time.Second

// Pool keeps fresh namespaces ready. Its methods may run concurrently.
type Pool struct {
	ready chan *Namespace
	taken chan struct{}
	stop  context.CancelFunc
	done  chan struct{}
}

// NewPool starts to make size namespaces in the background.
func NewPool(size int) *Pool {
	ctx, stop := context.WithCancel(context.Background())
	p := &Pool{
		ready: make(chan *Namespace, max(size, 0)),
		taken: make(chan struct{}, 1),
		stop:  stop,
		done:  make(chan struct{}),
	}
	go p.refill(ctx)
	return p
}

// Get returns an unused namespace, which the caller closes. If none is ready
// it makes one.
func (p *Pool) Get() (*Namespace, error) {
	defer func() {
		select {
		case p.taken <- struct{}{}:
		default:
		}
	}()
	select {
	case n := <-p.ready:
		return n, nil
	default:
		return New()
	}
}

// Close releases the namespaces that nobody has taken.
func (p *Pool) Close() {
	p.stop()
	<-p.done
	for {
		select {
		case n := <-p.ready:
			n.Close()
		default:
			return
		}
	}
}

func (p *Pool) refill(ctx context.Context) {
	defer close(p.done)
	for {
		for len(p.ready) < cap(p.ready) && ctx.Err() == nil {
			n, err := New()
			if err != nil {
				break // Get meets the same error and reports it.
			}
			p.ready <- n
		}
		if !p.awaitNeed(ctx) {
			return
		}
	}
}

// awaitNeed returns true when it is time to refill, and false when ctx has ended.
func (p *Pool) awaitNeed(ctx context.Context) bool {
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
