package repo

import "slices"

// maxDepth is the most layers that Shorten leaves in a volume.
const maxDepth = 12

// Shorten returns a volume with the same bytes and few layers. Where v is too
// deep it merges the indexes of its upper layers into one, and copies no data.
// The lowest layer, which many snapshots share, stays as it is.
func (w *Writer) Shorten(v Volume) (Volume, error) {
	if len(v.Layers) <= maxDepth {
		return v, nil
	}
	if err := w.Flush(); err != nil {
		return Volume{}, err
	}
	s, err := w.Open(Volume{Size: v.Size, Layers: v.Layers})
	if err != nil {
		return Volume{}, err
	}
	return w.merge(v, s, layersToKeep(s))
}

// Flatten returns a committed volume as one layer with the same bytes. It copies no data.
func (w *Writer) Flatten(v Volume) (Volume, error) {
	s, err := w.Open(Volume{Size: v.Size, Layers: v.Layers})
	if err != nil {
		return Volume{}, err
	}
	return w.merge(v, s, 0)
}

// merge makes one layer of all but the lowest keep.
func (w *Writer) merge(v Volume, s *Stack, keep int) (Volume, error) {
	s.layers = s.layers[keep:]
	merged := w.NewLayer()
	merged.Bottom = keep == 0 && len(v.Remote) == 0
	for e, err := range s.Extents(w.ctx, 0, v.Size) {
		if err == nil {
			err = merged.Add(e)
		}
		if err != nil {
			return Volume{}, err
		}
	}
	top, err := merged.Finish()
	v.Layers = append(slices.Clone(v.Layers[:keep]), top)
	return v, err
}

// layersToKeep merges at least half the stack, and then each layer that is no
// larger than those above it together, so a large index is rarely rewritten.
func layersToKeep(s *Stack) int {
	var above int64
	keep := len(s.layers)
	for ; keep > 1; keep-- {
		extents := s.layers[keep-1].Load().info().Extents
		if keep <= maxDepth/2 && extents > above {
			break
		}
		above += extents
	}
	return keep
}
