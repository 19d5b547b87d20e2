package staging

import (
	"context"
	"slices"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"aenv/repo"
)

const (
	// maxLoans is how many of the chunks that it has lately stored a node remembers,
	// at up to 400 bytes each.
	maxLoans = 128 << 10
	// Memory's small chunks are seldom met again, and would crowd out the disks'.
	minMemoryLoan = 4

	// One page in sampleEvery stands for the disks of a commit in flight.
	sampleEvery = 64
	maxSample   = 4096
	minOverlap  = 4
	// waitPerSample bounds the wait for a sibling by about the work that it saves.
	waitPerSample = 4 * time.Millisecond
	maxWait       = 2 * time.Second
)

// loan is a stored chunk and the sums of its pages.
type loan struct {
	chunk *repo.Chunk
	sums  []uint64
}

// loanKey keeps loans among sandboxes of one image.
type loanKey struct {
	image repo.Digest
	first uint64 // sum
}

// lender lets commits share what their siblings on the node have stored.
type lender struct {
	loans *lru.Cache[loanKey, loan]

	mu      sync.Mutex
	flights []*flight
}

// flight is a commit whose chunks are not on offer yet.
type flight struct {
	sample []loanKey
	landed chan struct{}
}

func newLender() *lender {
	loans, _ := lru.New[loanKey, loan](maxLoans) // fails only over the size
	return &lender{loans: loans}
}

// offer remembers the chunks of an upload that is durable.
func (l *lender) offer(u *upload) {
	for _, lent := range u.loans {
		if isDisk(u.layer) || len(lent.sums) >= minMemoryLoan {
			l.loans.Add(loanKey{u.image, lent.sums[0]}, lent)
		}
	}
}

// find returns the chunks of which the upload seems to have every page.
func (l *lender) find(u *upload) (chunks []repo.Chunk) {
	lacks := func(sum uint64) bool { return u.holder(sum) == nil }
	for sum := range u.pages {
		if lent, ok := l.loans.Get(loanKey{u.image, sum}); ok && !slices.ContainsFunc(lent.sums, lacks) {
			chunks = append(chunks, *lent.chunk)
		}
	}
	return chunks
}

// takeOff announces a commit of these disks until landed is called. If an earlier
// one stores much the same, it first gives that a while to land.
func (l *lender) takeOff(ctx context.Context, disks []*upload) (landed func()) {
	own, sampled := &flight{landed: make(chan struct{})}, map[loanKey]bool{}
	for _, u := range disks {
		for sum := range u.pages {
			if key := (loanKey{u.image, sum}); sum%sampleEvery == 0 {
				sampled[key] = true
				if len(own.sample) < maxSample {
					own.sample = append(own.sample, key)
				}
			}
		}
	}
	l.mu.Lock()
	earlier := slices.Clone(l.flights)
	l.flights = append(l.flights, own)
	l.mu.Unlock()

	for _, f := range earlier {
		var overlap int
		for _, key := range f.sample {
			if sampled[key] {
				overlap++
			}
		}
		if overlap >= max(minOverlap, len(f.sample)/4) {
			patience, cancel := context.WithTimeout(ctx, min(maxWait, time.Duration(overlap)*waitPerSample))
			_ = wait(patience, f.landed) // at worst both store the same
			cancel()
			break
		}
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.flights = slices.DeleteFunc(l.flights, func(f *flight) bool { return f == own })
		close(own.landed)
	}
}
