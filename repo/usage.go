package repo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Usage says where a repository's space goes.
type Usage struct {
	Names []NameUsage `json:"names"`
	// Total counts stored bytes once however many of the names need them, and
	// what deleting all the names together frees.
	Total Space `json:"total"`
	// StoreBytes is the size of all objects. UnneededBytes is the part of the packs,
	// layers and manifests that no name needs, whether asked about or not.
	StoreBytes    int64 `json:"storeBytes"`
	UnneededBytes int64 `json:"unneededBytes"`
}

// NameUsage is the space of one name.
type NameUsage struct {
	Name     string `json:"name"`
	Manifest Digest `json:"manifest"`
	Space
}

// Space is measured in bytes.
type Space struct {
	// Size is the length of the volumes, and DataBytes the part of it that reads
	// from chunks.
	Size      int64 `json:"size"`
	DataBytes int64 `json:"dataBytes"`
	// StoredBytes is what the chunks, indexes and manifest take in the store, and
	// FreedBytes the part that no other name needs.
	StoredBytes int64 `json:"storedBytes"`
	FreedBytes  int64 `json:"freedBytes"`
}

// Usage measures the given names, or all if there are none. Either way it reads
// the indexes of all names, each distinct layer and page once, and no data.
func (r *Repo) Usage(ctx context.Context, names []string) (*Usage, error) {
	usage, err := r.usage(ctx, names)
	if missing(err) { // a collector may have been at work
		return r.usage(ctx, names)
	}
	return usage, err
}

func (r *Repo) usage(ctx context.Context, names []string) (*Usage, error) {
	s := surveyor{repo: r, reader: r.NewReader(r)}
	usage := &Usage{Names: []NameUsage{}}
	asked, others, err := r.splitNames(ctx, names)
	if err != nil {
		return nil, err
	}
	refs := append(asked, others...)
	digests := make([]Digest, len(refs))
	for i, ref := range refs {
		digests[i] = ref.Manifest
	}
	var manifests once[Digest, *footprint]
	prints, err := manifests.get(ctx, digests, func(fresh []int, set func(int, *footprint)) error {
		return forEach(ctx, len(fresh), requests, func(ctx context.Context, n int) error {
			i := fresh[n]
			f, err := s.manifest(ctx, digests[i], i < len(asked))
			if err != nil {
				return fmt.Errorf("measure %s: %w", refs[i].Name, err)
			}
			set(i, f)
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	sums := s.ledger.tally(len(prints), func(i int) ([]span, bool) { return prints[i].spans(), i < len(asked) })
	usage.Total = Space{StoredBytes: sums.asked, FreedBytes: sums.onlyAsked}
	for i, ref := range asked {
		space := Space{Size: prints[i].size, DataBytes: prints[i].data}
		space.StoredBytes, space.FreedBytes = sums.of(prints[i].spans())
		usage.Names = append(usage.Names, NameUsage{ref.Name, ref.Manifest, space})
		usage.Total.Size += space.Size
		usage.Total.DataBytes += space.DataBytes
	}
	return usage, r.measureStore(ctx, usage, sums.needed)
}

// splitNames returns the given names, each once, and all the others.
func (r *Repo) splitNames(ctx context.Context, names []string) (asked, others []Ref, err error) {
	seen := map[string]bool{}
	for _, name := range names {
		ref, err := r.Resolve(ctx, name)
		if err != nil {
			return nil, nil, err
		}
		if !seen[ref.Name] {
			seen[ref.Name], asked = true, append(asked, ref)
		}
	}
	for ref, err := range r.Names(ctx, "", "") {
		if err != nil {
			return nil, nil, err
		}
		if !seen[ref.Name] {
			others = append(others, Ref{Name: ref.Name, Manifest: ref.Manifest})
		}
	}
	if len(names) == 0 {
		return others, nil, nil
	}
	return asked, others, nil
}

func (r *Repo) measureStore(ctx context.Context, usage *Usage, needed int64) error {
	var content int64
	for object, err := range r.store.List(ctx, "", "") {
		if err != nil {
			return err
		}
		usage.StoreBytes += object.Size
		if dir, _, _ := strings.Cut(object.Key, "/"); dir == "packs" || dir == "layers" || dir == "manifests" {
			content += object.Size
		}
	}
	usage.UnneededBytes = max(0, content-needed)
	return nil
}

// surveyor finds the stored bytes that manifests need, as spans of a ledger.
// Chunks written together lie together, so a layer comes to few spans.
type surveyor struct {
	repo   *Repo
	reader *Reader
	ledger ledger
	layers once[Digest, *layerFootprint]
	pages  once[pageCopy, []span]
	stacks once[Digest, int64] // visible data, by size and layers
}

type footprint struct {
	object     span
	layers     []*layerFootprint
	size, data int64
}

type layerFootprint struct {
	spans     []span
	data, end int64
}

func (f *footprint) spans() []span {
	spans := []span{f.object}
	for _, l := range f.layers {
		spans = append(spans, l.spans...)
	}
	return mergeSpans(spans)
}

// manifest also finds the logical sizes, if asked.
func (s *surveyor) manifest(ctx context.Context, d Digest, logical bool) (*footprint, error) {
	m, data, err := s.repo.manifest(ctx, d)
	if errors.Is(err, ErrNotFound) {
		err = s.repo.damaged(manifestKey(d), errMissing)
	}
	if err != nil {
		return nil, err
	}
	f := &footprint{object: s.ledger.object(len(data))}
	digests := m.layers()
	f.layers, err = s.layers.get(ctx, digests, func(fresh []int, set func(int, *layerFootprint)) error {
		for _, i := range fresh {
			l, err := s.layer(ctx, digests[i])
			if err != nil {
				return err
			}
			set(i, l)
		}
		return nil
	})
	if err != nil || !logical {
		return f, err
	}
	for _, v := range m.Volumes {
		f.size += v.Size
		if len(v.Layers) > 0 {
			data, err := s.visible(ctx, v, f.layers[slices.Index(digests, v.Layers[0])])
			if err != nil {
				return nil, err
			}
			f.data += data
		}
	}
	return f, nil
}

func (s *surveyor) layer(ctx context.Context, d Digest) (*layerFootprint, error) {
	l, err := s.repo.layer(ctx, d)
	if err != nil {
		return nil, err
	}
	pages, err := eachPage(ctx, &s.pages, l, func(refs []pageRef) ([][]span, error) {
		pages, err := s.repo.readPages(ctx, s.repo, d, refs)
		spans := make([][]span, len(pages))
		for i, p := range pages {
			spans[i] = s.ledger.chunks(append(slices.Clip(p.chunks), refs[i].index, refs[i].locations))
		}
		return spans, err
	})
	if err != nil {
		return nil, err
	}
	spans := append(slices.Concat(pages...), s.ledger.object(len(l.encode())))
	f := &layerFootprint{spans: slices.Clone(mergeSpans(spans)), data: l.info().Bytes}
	if n := len(l.pages); n > 0 {
		f.end = l.pages[n-1].end
	}
	return f, nil
}

// visible returns the bytes of a volume that read from chunks. It adds up what
// each layer changes, so a base under many snapshots is not walked for each.
func (s *surveyor) visible(ctx context.Context, v Volume, bottom *layerFootprint) (int64, error) {
	keys := make([]Digest, len(v.Layers))
	chain := appendNumbers(nil, v.Size)
	for i, d := range v.Layers {
		keys[i] = Sum(append(chain, d[:]...))
		chain = slices.Clone(keys[i][:])
	}
	changes, err := s.stacks.get(ctx, keys, func(fresh []int, set func(int, int64)) (err error) {
		for _, i := range fresh {
			change := bottom.data
			if i > 0 || bottom.end > v.Size {
				if change, err = s.topChange(ctx, Volume{Size: v.Size, Layers: v.Layers[:i+1]}); err != nil {
					return err
				}
			}
			set(i, change)
		}
		return nil
	})
	var total int64
	for _, change := range changes {
		total += change
	}
	return total, err
}

// topChange returns the data that a volume's top layer adds, less what it hides.
func (s *surveyor) topChange(ctx context.Context, v Volume) (change int64, err error) {
	v.Remote = nil // they take no room here
	all, err := s.reader.Volume(ctx, v)
	if err != nil {
		return 0, err
	}
	n := len(all.layers) - 1
	top, below := *all, *all
	top.layers, below.layers = all.layers[n:], all.layers[:n]
	var covered []span
	for e, err := range top.Extents(ctx, 0, v.Size) {
		if err != nil {
			return 0, err
		}
		if covered = appendSpan(covered, span{e.Offset, e.End()}); e.Chunk != nil {
			change += e.Length
		}
	}
	for _, c := range covered {
		for e, err := range below.Extents(ctx, c.start, c.end-c.start) {
			if err != nil {
				return 0, err
			} else if e.Chunk != nil {
				change -= e.Length
			}
		}
	}
	return change, nil
}
