package repo

import "slices"

// relocate gives a layer a new placement, which the next Flush stores in place of
// the old one. Root and index parts stay byte for byte, so the digest does too.
//
// move is given chunks as the old placement has them, and returns where each is
// to be from now on: the same place, or a chunk from this Writer's Put or packer.
// It is asked about the two parts of each page before they are read, so it can
// supply those too.
func (w *Writer) relocate(l *layer, move func(chunks []Chunk) ([]*Chunk, error)) error {
	return w.replace(l, func(parts []Chunk) ([][]byte, error) { return w.readMovedParts(parts, move) }, move)
}

// replace is relocate with its own way to read the pages' parts.
func (w *Writer) replace(l *layer, readParts func([]Chunk) ([][]byte, error), move func([]Chunk) ([]*Chunk, error)) error {
	placer := pagePlacer{writer: w}
	for refs := range slices.Chunk(l.pages, pageBatch) {
		parts, err := readParts(pageParts(refs))
		if err != nil {
			return err
		}
		for i, ref := range refs {
			p, err := ref.decode(parts[2*i], parts[2*i+1])
			if err != nil {
				return w.repo.damaged(layerKey(l.digest), err)
			}
			chunks, err := move(p.chunks)
			if err != nil {
				return err
			}
			if err := placer.add(ref, parts[2*i], chunks); err != nil {
				return err
			}
		}
	}
	if err := placer.store(); err != nil {
		return err
	}
	placer.finish(l.root)
	return nil
}

// readMovedParts returns the two parts of each page, from wherever move puts
// them, and makes them known so that a part that stays the same is not stored again.
func (w *Writer) readMovedParts(chunks []Chunk, move func([]Chunk) ([]*Chunk, error)) ([][]byte, error) {
	moved, err := move(chunks)
	if err != nil {
		return nil, err
	}
	w.packer.settle()
	unstored := false
	for i, c := range moved {
		unstored = unstored || *c != chunks[i]
		chunks[i] = *c
		if w.known.find(c.Digest) == nil {
			w.known.add(c)
		}
	}
	if unstored {
		if err := w.packer.flush(); err != nil {
			return nil, err
		}
	}
	return w.repo.ReadChunks(w.ctx, chunks)
}
