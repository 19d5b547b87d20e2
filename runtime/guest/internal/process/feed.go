package process

import (
	"slices"
	"sync"
	"time"
)

// backlog is how many reads a follower may lag before the command waits for it.
const backlog = 16

// feed keeps the end of a command's output, and hands all of it to its followers.
// A slow follower slows the command and loses nothing; one that takes nothing for
// the whole stall time is dropped, unless it is patient.
type feed struct {
	stall time.Duration
	// publishing gives all followers the order in which output is kept.
	publishing sync.Mutex

	mu        sync.Mutex
	kept      kept
	followers []*follower // replaced, never modified
}

type follower struct {
	// missed was written before it came, from the offset start on.
	missed  []piece
	start   int64
	output  chan piece
	gone    chan struct{} // closed once it has left or been dropped
	leaving sync.Once
	patient bool
}

func (f *feed) follow(offset int64, patient bool) *follower {
	w := &follower{output: make(chan piece, backlog), gone: make(chan struct{}), patient: patient}
	f.mu.Lock()
	defer f.mu.Unlock()
	w.missed, w.start = f.kept.since(offset)
	f.followers = append(slices.Clip(f.followers), w)
	return w
}

func (f *feed) leave(w *follower) {
	w.leaving.Do(func() {
		close(w.gone)
		f.mu.Lock()
		defer f.mu.Unlock()
		f.followers = slices.DeleteFunc(slices.Clone(f.followers), func(other *follower) bool { return other == w })
	})
}

func (f *feed) publish(out piece) {
	f.publishing.Lock()
	defer f.publishing.Unlock()
	f.mu.Lock()
	f.kept.add(out)
	followers := f.followers
	f.mu.Unlock()
	for _, w := range followers {
		select {
		case w.output <- out:
			continue
		default:
		}
		var stalled <-chan time.Time
		if !w.patient {
			stalled = time.After(f.stall)
		}
		select {
		case w.output <- out:
		case <-w.gone:
		case <-stalled:
			f.leave(w)
		}
	}
}

// cost is what the kept output takes of memory.
func (f *feed) cost() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.kept.cost()
}

// forget drops the kept output, and returns its cost.
func (f *feed) forget() (cost int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	cost, f.kept = f.kept.cost(), kept{start: f.kept.start + int64(f.kept.size)}
	return cost
}
