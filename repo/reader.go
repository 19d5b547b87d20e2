package repo

import (
	"context"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
)

// A Reader keeps this many decoded layer roots and pages (about 25 KiB each).
const (
	cachedLayers = 1024
	cachedPages  = 1024
)

// Reader opens volumes. It is safe for concurrent use, and volumes opened
// through one Reader share its decoded indexes.
type Reader struct {
	repo   *Repo
	src    ChunkSource
	remote RemoteOpener
	layers *lru.Cache[Digest, *placed]
	pages  *lru.Cache[pageKey, *page]
}

type pageKey struct{ index, locations Digest }

// placed is a layer with the latest placement that was seen for it.
type placed = atomic.Pointer[layer]

// NewReader returns a Reader that takes chunks, index pages included, from src.
func (r *Repo) NewReader(src ChunkSource) *Reader {
	return &Reader{
		repo:   r,
		src:    src,
		layers: must(lru.New[Digest, *placed](cachedLayers)),
		pages:  must(lru.New[pageKey, *page](cachedPages)),
	}
}

// Volume opens a volume. It reads each layer's root; pages and data follow on demand.
// It refuses a volume with remote layers unless the Reader comes from WithRemote.
func (rd *Reader) Volume(ctx context.Context, v Volume) (*Stack, error) {
	s := &Stack{reader: rd, size: v.Size, layers: make([]*placed, len(v.Layers))}
	if err := s.openRemote(ctx, v); err != nil {
		return nil, err
	}
	var missing []int
	for i, d := range v.Layers {
		if s.layers[i], _ = rd.layers.Get(d); s.layers[i] == nil {
			missing = append(missing, i)
		}
	}
	err := forEach(ctx, len(missing), requests, func(ctx context.Context, n int) error {
		i := missing[n]
		l, err := rd.repo.layer(ctx, v.Layers[i])
		if err != nil {
			return err
		}
		s.layers[i] = rd.remember(l)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (rd *Reader) remember(l *layer) *placed {
	p := new(placed)
	p.Store(l)
	rd.layers.Add(l.digest, p)
	return p
}

func (rd *Reader) page(ctx context.Context, l *layer, n int) (*page, error) {
	key := pageKey{l.pages[n].index.Digest, l.pages[n].locations.Digest}
	if p, ok := rd.pages.Get(key); ok {
		return p, nil
	}
	pages, err := rd.repo.readPages(ctx, rd.src, l.digest, l.pages[n:n+1])
	if err != nil {
		return nil, err
	}
	rd.pages.Add(key, pages[0])
	return pages[0], nil
}
