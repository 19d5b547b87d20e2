package repo

import (
	"context"
	"slices"
)

// There is no global chunk index. A Writer finds equal chunks among those of a
// few donors and those that it has met lately, at about 90 bytes of memory each.
const (
	maxBorrowed = 512 << 10
	maxExpected = 8 << 20
	maxLately   = 128 << 10 // in each of two generations
	// learnWindow is how far ahead a donor too large to learn whole is followed.
	learnWindow = 256 << 20
)

// knownChunks finds chunks by the first 8 bytes of their digest.
type knownChunks struct {
	borrowed, lately, earlier map[uint64]*Chunk
	room                      int // for borrowed chunks, beyond maxBorrowed
}

func (k *knownChunks) find(d Digest) *Chunk {
	key := le.Uint64(d[:])
	for _, chunks := range [...]map[uint64]*Chunk{k.borrowed, k.lately, k.earlier} {
		if c := chunks[key]; c != nil && c.Digest == d {
			return c
		}
	}
	return nil
}

// add knows c for a while, forgetting the oldest to make room.
func (k *knownChunks) add(c *Chunk) {
	if k.lately == nil || len(k.lately) == maxLately {
		k.lately, k.earlier = map[uint64]*Chunk{}, k.lately
	}
	k.lately[le.Uint64(c.Digest[:])] = c
}

// borrow knows c for good, unless it is known or there is no room.
func (k *knownChunks) borrow(c Chunk) {
	if k.borrowed == nil {
		k.borrowed = map[uint64]*Chunk{}
	}
	if !k.full() && k.find(c.Digest) == nil {
		k.borrowed[le.Uint64(c.Digest[:])] = &c
	}
}

func (k *knownChunks) full() bool { return len(k.borrowed) >= maxBorrowed+k.room }

// donors is what a Writer has learnt from.
type donors struct {
	damaged map[PackID]bool // nil until loaded
	layers  map[Digest]bool
	pages   map[Digest]bool // by index part
	// large is the first donor's root disk, if it was too large to learn whole.
	// It has been learnt from largeFrom to largeTo.
	large              *Stack
	largeFrom, largeTo int64
}

// Expect says that about so many chunks will be put, so that the Writer makes
// room for a donor of that size. Call it before Borrow.
func (w *Writer) Expect(chunks int) { w.known.room = min(max(chunks, 0), maxExpected) }

// Borrow lets the Writer share the chunks of what name now points at, if
// anything, and of the latest imports of any name.
func (w *Writer) Borrow(name string) error { return w.borrow(name) }

func (w *Writer) borrow(name string, more ...Digest) error {
	recent, err := w.repo.recent(w.ctx)
	if err != nil {
		return err
	}
	digests := append(more, recent...)
	if ref, err := w.repo.Resolve(w.ctx, name); err == nil {
		digests = append([]Digest{ref.Manifest}, digests...)
	} else if !unusable(err) {
		return err
	}
	manifests, err := loadUsable(w.ctx, digests, w.repo.Manifest)
	if err != nil || len(manifests) == 0 {
		return err
	}
	if err := w.Learn(manifests[0].layers()...); err != nil {
		return err
	}
	if root, ok := manifests[0].Volume(RootVolume); ok && w.known.full() {
		if w.donors.large, err = w.Open(Volume{Size: root.Size, Layers: root.Layers}); err != nil && !unusable(err) {
			return err
		}
	}
	var layers []Digest
	for _, m := range manifests[1:] {
		layers = append(layers, m.layers()...)
	}
	return w.Learn(layers...)
}

// loadUsable loads objects in parallel and in order, leaving out the lost ones.
func loadUsable[T any](ctx context.Context, digests []Digest, load func(context.Context, Digest) (*T, error)) ([]*T, error) {
	loaded := make([]*T, len(digests))
	err := forEach(ctx, len(digests), requests, func(ctx context.Context, i int) (err error) {
		if loaded[i], err = load(ctx, digests[i]); unusable(err) {
			return nil
		}
		return err
	})
	return slices.DeleteFunc(loaded, func(v *T) bool { return v == nil }), err
}

// Learn lets the Writer share the chunks of these layers, as far as its memory
// goes. What is lost or known to be damaged is passed over.
func (w *Writer) Learn(layers ...Digest) error {
	if err := w.loadDamaged(); err != nil {
		return err
	}
	var fresh []Digest
	for _, d := range layers {
		if !w.donors.layers[d] {
			w.donors.layers[d] = true
			fresh = append(fresh, d)
		}
	}
	for batch := range slices.Chunk(fresh, 4*requests) {
		if w.known.full() {
			break
		}
		loaded, _, err := w.holdLayers(batch)
		if err != nil {
			return err
		}
		for _, l := range slices.DeleteFunc(loaded, func(l *layer) bool { return l == nil }) {
			if err := w.learnLayer(l); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *Writer) loadDamaged() error {
	if w.donors.damaged != nil {
		return nil
	}
	damaged, err := w.repo.listPacks(w.ctx, damagedDir)
	if err == nil {
		w.donors = donors{damaged: damaged, layers: map[Digest]bool{}, pages: map[Digest]bool{}}
	}
	return err
}

func (w *Writer) learnLayer(l *layer) error {
	var fresh []pageRef
	for _, ref := range l.pages {
		if !w.donors.pages[ref.index.Digest] {
			w.donors.pages[ref.index.Digest] = true
			fresh = append(fresh, ref)
		}
	}
	for refs := range slices.Chunk(fresh, pageBatch) {
		if w.known.full() {
			break
		}
		pages, err := w.repo.readPages(w.ctx, w.repo, l.digest, refs)
		if unusable(err) {
			continue
		} else if err != nil {
			return err
		}
		for i, p := range pages {
			w.learnChunks(refs[i].index, refs[i].locations)
			w.learnChunks(p.chunks...)
		}
	}
	return nil
}

func (w *Writer) learnChunks(chunks ...Chunk) {
	for _, c := range chunks {
		if !w.donors.damaged[c.Pack] {
			w.known.borrow(c)
		}
	}
}

// learnAround follows a large donor along, so that a new version of a terabyte
// disk shares whatever stayed in its place.
func (w *Writer) learnAround(from, to int64) error {
	d := &w.donors
	if d.large == nil || d.largeFrom <= from && to <= d.largeTo {
		return nil
	}
	d.largeFrom, d.largeTo = from, max(to, from+learnWindow)
	for e, err := range d.large.Extents(w.ctx, d.largeFrom, d.largeTo-d.largeFrom) {
		if err != nil && !unusable(err) {
			return err
		}
		if e.Chunk != nil && !d.damaged[e.Chunk.Pack] && w.known.find(e.Chunk.Digest) == nil {
			w.known.add(e.Chunk)
		}
	}
	return nil
}
