package staging

import (
	"slices"
	"sync"

	"github.com/RoaringBitmap/roaring/v2"

	"aenv/repo"
)

// memory is what a capture knows of the memory that it sealed.
type memory struct {
	disks  []*Layer                   // as they were then
	read   map[string]*roaring.Bitmap // Seal.Read
	unused func() *roaring.Bitmap     // always the same; needs the layer retained
}

// describeMemory notes on the staged memory among tops what its capture knows,
// unless an earlier capture has sealed it. It needs a.mu.
func (a *Area) describeMemory(tops []*Layer, machine *repo.Machine, seal Seal) {
	at := slices.IndexFunc(tops, func(top *Layer) bool { return top.name == repo.MemoryVolume })
	if at < 0 || tops[at].memory != nil || tops[at].file() == nil {
		return
	}
	layer := tops[at]
	layer.memory = &memory{disks: disks(tops), read: seal.Read, unused: sync.OnceValue(func() *roaring.Bitmap {
		if a.cfg.Unused == nil || machine == nil || !seal.DropUnused {
			return nil
		}
		return a.cfg.Unused(layer, *machine)
	})}
}

// Unsettled returns the pages of the lineage's memory that its guest had freed when
// they were sealed. They are the one exception to a Layer never changing: a commit
// leaves them out, so that what lay below shows again. This covers every commit that
// has not ended yet, and that of the latest seal.
func (l *Lineage) Unsettled() *roaring.Bitmap {
	pages, top, a := roaring.New(), l.Layer(repo.MemoryVolume), l.area
	if top == nil {
		return pages
	}
	a.mu.Lock()
	staged, _ := top.chain()
	layers := retain(append(staged, top))
	a.mu.Unlock()
	for _, layer := range layers {
		if layer.memory != nil && layer.memory.unused() != nil {
			pages.Or(layer.memory.unused())
		}
	}
	a.mu.Lock()
	defer a.unlock()
	a.release(layers...)
	return pages
}
