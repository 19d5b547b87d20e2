package process

import (
	"slices"
	"sync"
	"time"

	pb "aenv/runtime/guest/internal/api/processpb"
)

// backlog is how many reads a follower may lag before the command waits for it.
const backlog = 16

// feed hands a command's output to its followers. A slow follower slows the
// command and loses nothing; one that takes nothing for the whole stall time is
// dropped, unless it is patient. Output that nobody follows is discarded.
type feed struct {
	stall time.Duration

	mu        sync.Mutex
	followers []*follower // replaced, never modified
}

type follower struct {
	output  chan *pb.Output
	gone    chan struct{} // closed once it has left or been dropped
	leaving sync.Once
	patient bool
}

func (f *feed) follow(patient bool) *follower {
	w := &follower{output: make(chan *pb.Output, backlog), gone: make(chan struct{}), patient: patient}
	f.mu.Lock()
	defer f.mu.Unlock()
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

func (f *feed) publish(out *pb.Output) {
	f.mu.Lock()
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
