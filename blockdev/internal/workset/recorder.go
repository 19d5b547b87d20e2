package workset

import (
	"cmp"
	"slices"
	"sync"

	"aenv/repo"
)

// Recorder gathers reads into a Set, until that is full. The zero value is
// ready, and its methods may run concurrently.
type Recorder struct {
	mu    sync.Mutex
	later bool
	pages map[place]bool // whether a page was first read in the later stage
}

type place struct {
	volume string
	page   int64
}

// Read notes a read.
func (r *Recorder) Read(volume string, off, length int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pages == nil {
		r.pages = map[place]bool{}
	}
	for n := off / page; n*page < off+length && len(r.pages) < maxPages; n++ {
		if _, seen := r.pages[place{volume, n}]; !seen {
			r.pages[place{volume, n}] = r.later
		}
	}
}

// Mark ends the first stage.
func (r *Recorder) Mark() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.later = true
}

// Set returns what has been read so far.
func (r *Recorder) Set() Set {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := Set{First: Stage{}, Later: Stage{}}
	for at, later := range r.pages {
		stage := s.First
		if later {
			stage = s.Later
		}
		stage[at.volume] = append(stage[at.volume], repo.Range{Offset: at.page * page, Length: page})
	}
	for _, stage := range []Stage{s.First, s.Later} {
		for volume, ranges := range stage {
			slices.SortFunc(ranges, func(a, b repo.Range) int { return cmp.Compare(a.Offset, b.Offset) })
			stage[volume] = Widen(ranges, page, 0, repo.MaxVolume)
		}
	}
	return s
}
