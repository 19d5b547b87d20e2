package repo

import (
	"context"
	"hash/maphash"
	"sync"
)

// once remembers a result for each key, so that concurrent callers with mostly
// the same keys do each piece of work a single time. The zero value is ready.
type once[K comparable, V any] struct {
	mu    sync.Mutex
	cells map[K]*onceCell[V]
}

type onceCell[V any] struct {
	value V
	claim *onceClaim
}

// onceClaim is one caller's work on several cells.
type onceClaim struct {
	done chan struct{}
	err  error
}

// get returns the result of each key. work is given the positions of the keys that
// nobody has taken on, and sets their results. It must not call get on o.
func (o *once[K, V]) get(ctx context.Context, keys []K, work func(fresh []int, set func(i int, value V)) error) ([]V, error) {
	own := &onceClaim{done: make(chan struct{})}
	cells, fresh := o.take(keys, own)
	if len(fresh) > 0 {
		own.err = work(fresh, func(i int, value V) { cells[i].value = value })
	}
	if own.err != nil && ctx.Err() != nil {
		own.err = context.Cause(ctx) // others should hear why the work was stopped
	}
	close(own.done)
	values := make([]V, len(keys))
	var ended *onceClaim
	for i, cell := range cells {
		if cell.claim != ended {
			select {
			case <-cell.claim.done:
				ended = cell.claim
			case <-ctx.Done():
				return nil, context.Cause(ctx)
			}
		}
		if cell.claim.err != nil {
			return nil, cell.claim.err
		}
		values[i] = cell.value
	}
	return values, nil
}

func (o *once[K, V]) take(keys []K, own *onceClaim) (cells []*onceCell[V], fresh []int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.cells == nil {
		o.cells = map[K]*onceCell[V]{}
	}
	cells = make([]*onceCell[V], len(keys))
	for i, key := range keys {
		if cells[i] = o.cells[key]; cells[i] == nil {
			cells[i] = &onceCell[V]{claim: own}
			o.cells[key], fresh = cells[i], append(fresh, i)
		}
	}
	return cells, fresh
}

// pageCopy stands, within this process, for one stored copy of a page.
type pageCopy [2]uint64

var pageCopySeeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

func (ref *pageRef) copyID() pageCopy {
	parts := [2]Chunk{ref.index, ref.locations}
	return pageCopy{maphash.Comparable(pageCopySeeds[0], parts), maphash.Comparable(pageCopySeeds[1], parts)}
}

// eachPage returns a result for each of a layer's pages. work gets those that no
// other layer has brought, a batch at a time.
func eachPage[V any](ctx context.Context, known *once[pageCopy, V], l *layer, work func(refs []pageRef) ([]V, error)) ([]V, error) {
	keys := make([]pageCopy, len(l.pages))
	for i := range l.pages {
		keys[i] = l.pages[i].copyID()
	}
	return known.get(ctx, keys, func(fresh []int, set func(int, V)) error {
		for len(fresh) > 0 {
			refs := make([]pageRef, min(len(fresh), pageBatch))
			for n := range refs {
				refs[n] = l.pages[fresh[n]]
			}
			values, err := work(refs)
			if err != nil {
				return err
			}
			for n, value := range values {
				set(fresh[n], value)
			}
			fresh = fresh[len(refs):]
		}
		return nil
	})
}
