package repo

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"aenv/repo/store"
)

// holdLayers pins layers and the packs of their present placements, so that their
// chunks may go into new layers. A layer that is gone or damaged gives nil, and
// lost says why.
func (w *Writer) holdLayers(digests []Digest) (layers []*layer, lost, err error) {
	layers, errs := make([]*layer, len(digests)), make([]error, len(digests))
	// A layer's packs exist while it does. So if one still lists only pinned packs
	// after they were pinned, they are all there and will stay.
	for {
		err := forEach(w.ctx, len(digests), requests, func(ctx context.Context, i int) error {
			if layers[i], errs[i] = w.repo.layer(ctx, digests[i]); unusable(errs[i]) {
				return nil
			}
			return errs[i]
		})
		if err != nil {
			return nil, nil, err
		}
		var keys []string
		for _, l := range layers {
			if l != nil {
				keys = append(w.appendForeignPacks(keys, l), layerKey(l.digest))
			}
		}
		if len(w.pin.fresh(keys)) == 0 {
			for _, l := range layers {
				w.trustPacks(l)
			}
			return layers, cmp.Or(errs...), w.pin.check()
		}
		if err := w.pin.hold(w.ctx, keys...); err != nil {
			return nil, nil, err
		}
	}
}

func (w *Writer) trustPacks(l *layer) {
	if l != nil {
		for _, id := range l.packs {
			w.trusted[id] = true
		}
	}
}

// appendForeignPacks leaves out the Writer's own, which its pin covers by their IDs.
func (w *Writer) appendForeignPacks(keys []string, l *layer) []string {
	for _, id := range l.packs {
		if id.writer() != w.packer.id {
			keys = append(keys, id.key())
		}
	}
	return keys
}

// holdOutput pins the finished layers, their packs and more, and makes sure of
// any pack that came from elsewhere than a held layer.
func (w *Writer) holdOutput(more ...string) error {
	keys := slices.Clone(more)
	var unsure []PackID
	for _, l := range w.layers {
		keys = append(w.appendForeignPacks(keys, l), layerKey(l.digest))
		for _, id := range l.packs {
			if id.writer() != w.packer.id && !w.trusted[id] && !slices.Contains(unsure, id) {
				unsure = append(unsure, id)
			}
		}
	}
	if err := w.pin.hold(w.ctx, keys...); err != nil {
		return err
	}
	return forEach(w.ctx, len(unsure), requests, func(ctx context.Context, i int) error {
		_, err := w.repo.readPack(ctx, unsure[i], 0, 1)
		return err
	})
}

// Open opens a committed volume whose extents may be added to this Writer's
// layers: its chunks are safe from garbage collection until Close.
func (w *Writer) Open(v Volume) (*Stack, error) {
	layers, lost, err := w.holdLayers(v.Layers)
	if err != nil {
		return nil, err
	} else if lost != nil {
		return nil, lost
	}
	reader := w.repo.NewReader(w.repo)
	for _, l := range layers {
		reader.remember(l)
	}
	return reader.Volume(w.ctx, v)
}

// Hold keeps a manifest and all that it needs until Close, or returns
// ErrNotFound if it has been collected.
func (w *Writer) Hold(d Digest) (*Manifest, error) {
	if err := w.pin.hold(w.ctx, manifestKey(d)); err != nil {
		return nil, err
	}
	return w.repo.Manifest(w.ctx, d)
}

// Rely lets chunks that the caller remembers from these packs go into the Writer's
// layers. It returns the packs that may be used: they exist, are not known to be
// damaged, and are safe from garbage collection until Close.
func (w *Writer) Rely(packs []PackID) (map[PackID]bool, error) {
	if len(packs) == 0 {
		return nil, nil
	}
	keys, errs := make([]string, len(packs)), make([]error, len(packs))
	for i, id := range packs {
		keys[i] = id.key()
	}
	var both errgroup.Group
	both.Go(w.loadDamaged)
	both.Go(func() error {
		if err := w.pin.hold(w.ctx, keys...); err != nil {
			return err
		}
		return forEach(w.ctx, len(packs), requests, func(ctx context.Context, i int) error {
			if _, errs[i] = w.repo.store.Get(ctx, keys[i], 0, 1); errors.Is(errs[i], store.ErrNotFound) {
				return nil
			}
			return errs[i]
		})
	})
	if err := both.Wait(); err != nil {
		return nil, err
	}
	usable := map[PackID]bool{}
	for i, id := range packs {
		if errs[i] == nil && !w.donors.damaged[id] {
			usable[id], w.trusted[id] = true, true
		}
	}
	return usable, nil
}
