package repo

import (
	"context"
	"errors"
	"slices"
)

// repairBatch is how many layers are mended together.
const repairBatch = 256

// RepairReport is the result of Repair.
type RepairReport struct {
	// Report is that of the check after the repair, so its Damage is what remains.
	Report
	// Mended is the damage that no checked name depends on any more.
	Mended []Damage `json:"mended"`
	// FetchedBytes counts the chunks taken from the remote, as stored.
	FetchedBytes int64 `json:"fetchedBytes"`
}

// Repair verifies like Verify, mends what it can, and verifies again. It takes
// from remote only what is lost here, by digest, and rescues the rest of a damaged
// pack from the pack itself. Chunks go into new packs and the affected layers get
// new placements; no digest or name changes. A damaged name record stays damaged.
func (r *Repo) Repair(ctx context.Context, remote *Repo, names []string, progress func(bytes int64)) (*RepairReport, error) {
	v := r.newVerifier(progress)
	before, err := v.run(ctx, names)
	if err != nil {
		return nil, err
	}
	if len(before.Damage) == 0 {
		return &RepairReport{Report: *before, Mended: []Damage{}}, nil
	}
	w := r.NewWriter(ctx, WriterOptions{})
	defer w.Close()
	m := mender{salvager: newSalvager(w, v, remote), pages: map[pageCopy]*mendedPage{}}
	if err := m.run(); err != nil {
		return nil, err
	}
	again := r.newVerifier(progress)
	again.meter.total = v.meter.total
	after, err := again.run(ctx, names)
	if err != nil {
		return nil, err
	}
	after.Bytes -= v.meter.total
	mended := slices.DeleteFunc(v.sortedDamage(), func(d Damage) bool { return again.damage[d.Key] != nil })
	return &RepairReport{Report: *after, Mended: mended, FetchedBytes: m.fetched}, nil
}

// mender replaces the manifests and layers that a verifier found wanting.
type mender struct {
	*salvager
	pages map[pageCopy]*mendedPage
}

// mendedPage is a page on its way to having two readable parts.
type mendedPage struct {
	ref  pageRef  // a part whose place is unknown has no stored size
	twin *pageRef // the page in the remote's copy of the layer, if it has one
	// unplaced holds its chunks while it lacks a location part.
	unplaced []Chunk
	lost     bool
}

func (m *mender) run() error {
	manifests, stored, err := m.fetchManifests()
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(m.verifier.badLayers, repairBatch) {
		if err := m.mendLayers(batch); err != nil {
			return err
		}
	}
	for i, manifest := range manifests {
		if _, err := m.w.commit(manifest, stored[i]); err != nil && !errors.Is(err, ErrCorrupt) {
			return err
		}
	}
	return nil
}

// fetchManifests also checks their layers, which the damage has hidden so far.
func (m *mender) fetchManifests() (manifests []*Manifest, stored [][]byte, err error) {
	v := m.verifier
	for _, d := range v.badManifests {
		manifest, data, err := m.remote.manifest(m.w.ctx, d)
		if unusable(err) {
			continue
		} else if err != nil {
			return nil, nil, err
		}
		if _, err := checkEach(m.w.ctx, &v.layers, manifest.layers(), v.checkLayer); err != nil {
			return nil, nil, err
		}
		manifests, stored = append(manifests, manifest), append(stored, data)
	}
	return manifests, stored, nil
}

func (m *mender) mendLayers(digests []Digest) error {
	layers, twins, err := m.load(digests)
	if err != nil {
		return err
	}
	fresh := m.newPages(layers, twins)
	for _, step := range []func([]*mendedPage) error{m.mendParts, m.mendData, m.placeAnew} {
		if err := step(fresh); err != nil {
			return err
		}
		if err := m.w.packer.flush(); err != nil {
			return err
		}
	}
	for _, l := range layers {
		if l != nil && m.useMendedPages(l) {
			if err := m.w.relocate(l, m.move); err != nil {
				return err
			}
		}
	}
	return m.w.Flush()
}

// load pins layers and returns them with the remote's copies; any may be nil. A
// layer that only the remote has comes without a placement.
func (m *mender) load(digests []Digest) (layers, twins []*layer, err error) {
	if layers, _, err = m.w.holdLayers(digests); err != nil {
		return nil, nil, err
	}
	twins = make([]*layer, len(digests))
	return layers, twins, forEach(m.w.ctx, len(digests), requests, func(ctx context.Context, i int) (err error) {
		if twins[i], err = m.remote.layer(ctx, digests[i]); unusable(err) {
			return nil
		} else if err != nil || layers[i] != nil {
			return err
		}
		layers[i] = &layer{digest: digests[i], root: twins[i].root}
		return layers[i].decodeRoot()
	})
}

// newPages returns those of the layers' pages that no earlier layer had.
func (m *mender) newPages(layers, twins []*layer) (fresh []*mendedPage) {
	for i, l := range layers {
		for n := 0; l != nil && n < len(l.pages); n++ {
			id := l.pages[n].copyID()
			if m.pages[id] == nil {
				m.pages[id] = &mendedPage{ref: l.pages[n]}
				fresh = append(fresh, m.pages[id])
			}
			if p := m.pages[id]; p.twin == nil && twins[i] != nil {
				p.twin = new(twins[i].pages[n])
			}
		}
	}
	return fresh
}

// mendParts makes each index part readable, and each location part that is whole.
// A location part describes this store, so the remote cannot supply it.
func (m *mender) mendParts(pages []*mendedPage) error {
	var indexes, locations, offers []Chunk
	for _, p := range pages {
		if m.unsafe(p.ref.index) {
			if indexes = append(indexes, p.ref.index); p.twin != nil {
				offers = append(offers, p.twin.index)
			}
		}
		if p.ref.locations.Stored > 0 && m.unsafe(p.ref.locations) {
			locations = append(locations, p.ref.locations)
		}
	}
	if _, err := m.copyFrom(m.w.repo, locations); err != nil {
		return err
	}
	if err := m.gather(indexes, func() ([]Chunk, error) { return offers, nil }); err != nil {
		return err
	}
	for _, p := range pages {
		p.ref.index, p.ref.locations = *m.best(p.ref.index), *m.best(p.ref.locations)
		p.lost = m.unsafe(p.ref.index)
	}
	return nil
}

// mendData gathers the chunks that lie in damaged packs, or nobody knows where.
func (m *mender) mendData(pages []*mendedPage) error {
	wanted := make([][]Chunk, len(pages))
	err := forEach(m.w.ctx, len(pages), requests, func(ctx context.Context, i int) error {
		chunks, err := m.chunksOf(ctx, pages[i])
		wanted[i] = slices.Clone(slices.DeleteFunc(slices.Clone(chunks), func(c Chunk) bool { return !m.unsafe(c) }))
		return err
	})
	if err != nil {
		return err
	}
	return m.gather(slices.Concat(wanted...), func() ([]Chunk, error) {
		offers := make([][]Chunk, len(pages))
		err := forEach(m.w.ctx, len(pages), requests, func(ctx context.Context, i int) error {
			if pages[i].twin == nil || !slices.ContainsFunc(wanted[i], m.lacks) {
				return nil
			}
			read, err := m.remote.readPages(ctx, m.remote, Digest{}, []pageRef{*pages[i].twin})
			if err == nil {
				offers[i] = read[0].chunks
			} else if !unusable(err) {
				return err
			}
			return nil
		})
		return slices.Concat(offers...), err
	})
}

// chunksOf reads a page's chunks, with their locations if those can be had.
func (m *mender) chunksOf(ctx context.Context, p *mendedPage) ([]Chunk, error) {
	r := m.w.repo
	if p.lost {
		return nil, nil
	}
	if !m.unsafe(p.ref.locations) {
		pages, err := r.readPages(ctx, r, Digest{}, []pageRef{p.ref})
		if err == nil {
			return pages[0].chunks, nil
		} else if !errors.Is(err, ErrCorrupt) {
			return nil, err
		}
	}
	parts, err := r.ReadChunks(ctx, []Chunk{p.ref.index})
	if err != nil {
		return nil, err
	}
	index, malformed := decodeIndex(parts[0])
	if p.lost = malformed != nil || !p.ref.describes(index); !p.lost {
		p.ref.locations, p.unplaced = Chunk{}, index.chunks
	}
	return p.unplaced, nil
}

// placeAnew writes the location parts that were lost.
func (m *mender) placeAnew(pages []*mendedPage) error {
	parts := map[*mendedPage]*Chunk{}
	for _, p := range pages {
		if p.lost || p.ref.locations.Stored > 0 {
			continue
		}
		if p.lost = slices.ContainsFunc(p.unplaced, m.lacks); !p.lost {
			chunks, err := m.move(p.unplaced)
			if err == nil {
				parts[p], err = m.w.Put(encodeLocations(chunks))
			}
			if err != nil {
				return err
			}
		}
		p.unplaced = nil
	}
	m.w.packer.settle()
	for p, c := range parts {
		p.ref.locations = *c
	}
	return nil
}

// useMendedPages points a layer at readable parts, unless one of its pages is lost.
func (m *mender) useMendedPages(l *layer) bool {
	for n := range l.pages {
		p := m.pages[l.pages[n].copyID()]
		if p.lost {
			return false
		}
		l.pages[n].index, l.pages[n].locations = p.ref.index, p.ref.locations
	}
	return true
}

// move leaves a chunk that could not be had where it was, still damaged.
func (m *mender) move(chunks []Chunk) ([]*Chunk, error) {
	moved := make([]*Chunk, len(chunks))
	for i, c := range chunks {
		moved[i] = m.best(c)
	}
	return moved, nil
}
