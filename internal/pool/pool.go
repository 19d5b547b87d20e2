// Package pool keeps things ready that are slow to make.
package pool

import (
	"context"
	"slices"
	"sync"
	"time"
)

// Making an item competes with the start that has just taken one. So a pool waits
// for a lull, and once it is half empty only for that start.
const (
	lull  = 5 * time.Second
	brief = 250 * time.Millisecond
	// review is how often items are checked, and a failed Make is tried again.
	review = 30 * time.Second
)

// Recipe says what a pool holds.
type Recipe[T comparable] struct {
	Size int
	Make func(context.Context) (T, error)
	// Good reports whether an item may stay. Without it, all do.
	Good func(context.Context, T) bool
	// Discard may run concurrently.
	Discard func(T)
	// Failed is told of the first in each series of failures to make one.
	Failed func(error)
}

// Pool holds items while Run runs. Its methods may run concurrently.
type Pool[T comparable] struct {
	recipe  Recipe[T]
	changed chan struct{}

	mu        sync.Mutex
	items     []T
	suspended bool
}

// New returns an empty pool.
func New[T comparable](recipe Recipe[T]) *Pool[T] {
	return &Pool[T]{recipe: recipe, changed: make(chan struct{}, 1)}
}

// Any fits every item.
func Any[T any](T) bool { return true }

// Take removes the oldest item that fits. It never waits.
func (p *Pool[T]) Take(fits func(T) bool) (item T, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	at := slices.IndexFunc(p.items, fits)
	if at < 0 {
		return item, false
	}
	item, p.items = p.items[at], slices.Concat(p.items[:at], p.items[at+1:])
	p.signal()
	return item, true
}

// Len counts the items that are ready.
func (p *Pool[T]) Len() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.items)
}

// Suspend discards all items and has none made, until it is called with false.
func (p *Pool[T]) Suspend(suspended bool) {
	p.mu.Lock()
	var dropped []T
	if suspended {
		dropped, p.items = p.items, nil
	} else if p.suspended {
		p.signal()
	}
	p.suspended = suspended
	p.mu.Unlock()
	var discarding sync.WaitGroup
	for _, item := range dropped {
		discarding.Go(func() { p.recipe.Discard(item) })
	}
	discarding.Wait()
}

func (p *Pool[T]) signal() {
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

// Run keeps the pool full, and leaves it empty when ctx ends.
func (p *Pool[T]) Run(ctx context.Context) {
	defer p.Suspend(true)
	reviews := time.NewTicker(review)
	defer reviews.Stop()
	var failure error
	for due := time.Now(); ; {
		var refill <-chan time.Time
		if !due.IsZero() {
			refill = time.After(time.Until(due))
		}
		select {
		case <-ctx.Done():
			return
		case <-p.changed:
			if soon := time.Now().Add(brief); p.Len() > p.recipe.Size/2 {
				due = time.Now().Add(lull)
			} else if due.IsZero() || due.After(soon) {
				due = soon
			}
		case <-reviews.C:
			p.weed(ctx)
			if due.IsZero() {
				due = time.Now()
			}
		case <-refill:
			err := p.fill(ctx)
			if err != nil && failure == nil && ctx.Err() == nil {
				p.recipe.Failed(err)
			}
			failure, due = err, time.Time{}
		}
	}
}

func (p *Pool[T]) fill(ctx context.Context) error {
	for ctx.Err() == nil && p.wanted() {
		item, err := p.recipe.Make(ctx)
		if err != nil {
			return err
		}
		if !p.add(item) {
			p.recipe.Discard(item)
		}
	}
	return nil
}

func (p *Pool[T]) wanted() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.suspended && len(p.items) < p.recipe.Size
}

// add takes an item, unless the pool has been suspended while that was made.
func (p *Pool[T]) add(item T) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.suspended {
		p.items = append(p.items, item)
	}
	return !p.suspended
}

func (p *Pool[T]) weed(ctx context.Context) {
	p.mu.Lock()
	items := slices.Clone(p.items)
	p.mu.Unlock()
	for _, item := range items {
		if p.recipe.Good == nil || p.recipe.Good(ctx, item) {
			continue
		}
		if _, ok := p.Take(func(other T) bool { return other == item }); ok {
			p.recipe.Discard(item)
		}
	}
}
