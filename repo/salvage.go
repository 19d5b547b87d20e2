package repo

import (
	"context"
	"errors"
	"path"
	"slices"
)

// salvager finds sound copies of chunks by their digests.
type salvager struct {
	w        *Writer
	verifier *verifier
	remote   *Repo
	have     map[Digest]*Chunk // in this repository, in a sound pack
	hopeless map[Digest]bool   // already looked for everywhere
	fetched  int64
}

func newSalvager(w *Writer, v *verifier, remote *Repo) *salvager {
	return &salvager{w: w, verifier: v, remote: remote, have: map[Digest]*Chunk{}, hopeless: map[Digest]bool{}}
}

// unsafe reports whether c lies in a damaged pack, or in no known place.
func (s *salvager) unsafe(c Chunk) bool { return c.Stored == 0 || s.verifier.badPacks[c.Pack] }

func (s *salvager) lacks(c Chunk) bool { return s.have[c.Digest] == nil }

// best returns a sound copy of c if it needs one and there is one, and else c.
func (s *salvager) best(c Chunk) *Chunk {
	if s.unsafe(c) && !s.lacks(c) {
		return s.have[c.Digest]
	}
	return &c
}

// gather gets what it can of the wanted chunks, cheapest source first: where they
// were, this repository's other packs if that is unknown, the remote's places that
// offers names, and all the remote's packs.
func (s *salvager) gather(wanted []Chunk, offers func() ([]Chunk, error)) error {
	open, unplaced := map[Digest]bool{}, map[Digest]bool{}
	var placed []Chunk
	for _, c := range wanted {
		if !s.lacks(c) || s.hopeless[c.Digest] {
			continue
		}
		if open[c.Digest] = true; c.Stored == 0 {
			unplaced[c.Digest] = true
		} else {
			placed = append(placed, c)
		}
	}
	if _, err := s.copyFrom(s.w.repo, placed); err != nil {
		return err
	}
	if err := s.search(s.w.repo, unplaced, s.adopt); err != nil {
		return err
	}
	if s.strike(open); len(open) == 0 {
		return nil
	}
	offered, err := offers()
	if err != nil {
		return err
	}
	if err := s.fetch(slices.DeleteFunc(offered, func(c Chunk) bool { return !open[c.Digest] })); err != nil {
		return err
	}
	err = s.search(s.remote, open, s.fetch)
	for d := range open {
		s.hopeless[d] = true
	}
	return err
}

func (s *salvager) strike(wanted map[Digest]bool) {
	for d := range wanted {
		if s.have[d] != nil {
			delete(wanted, d)
		}
	}
}

func (s *salvager) fetch(chunks []Chunk) error {
	n, err := s.copyFrom(s.remote, chunks)
	s.fetched += n
	return err
}

// adopt uses chunks of one of this repository's packs: in place if it is sound.
func (s *salvager) adopt(chunks []Chunk) error {
	v := s.verifier
	if _, err := checkEach(s.w.ctx, &v.packs, []PackID{chunks[0].Pack}, v.checkPack); err != nil {
		return err
	}
	if s.unsafe(chunks[0]) {
		_, err := s.copyFrom(s.w.repo, chunks)
		return err
	}
	for _, c := range chunks {
		s.have[c.Digest] = &c
	}
	return nil
}

// search reads the tables of r's packs, and so finds the chunks of all its layers.
// It hands take each pack's wanted chunks, and ends once none are left.
func (s *salvager) search(r *Repo, wanted map[Digest]bool, take func([]Chunk) error) error {
	if s.strike(wanted); len(wanted) == 0 {
		return nil
	}
	var batch []PackID
	for object, err := range r.store.List(s.w.ctx, "packs/", "") {
		if err != nil {
			return err
		}
		if id, ok := parsePackID(path.Base(object.Key)); ok {
			batch = append(batch, id)
		}
		if len(batch) == requests {
			if err := s.searchPacks(r, batch, wanted, take); err != nil || len(wanted) == 0 {
				return err
			}
			batch = batch[:0]
		}
	}
	return s.searchPacks(r, batch, wanted, take)
}

func (s *salvager) searchPacks(r *Repo, packs []PackID, wanted map[Digest]bool, take func([]Chunk) error) error {
	tables := make([][]Chunk, len(packs))
	err := forEach(s.w.ctx, len(packs), requests, func(ctx context.Context, i int) (err error) {
		if tables[i], err = r.packTable(ctx, packs[i]); errors.Is(err, ErrCorrupt) {
			return nil
		}
		return err
	})
	for i := 0; i < len(tables) && err == nil; i++ {
		if found := slices.DeleteFunc(tables[i], func(c Chunk) bool { return !wanted[c.Digest] }); len(found) > 0 {
			err = take(found)
			for _, c := range found {
				if !s.lacks(c) {
					delete(wanted, c.Digest)
				}
			}
		}
	}
	return err
}

// copyFrom stores those of r's chunks that are lacking and match their digests,
// and returns their stored size.
func (s *salvager) copyFrom(r *Repo, chunks []Chunk) (copied int64, err error) {
	for ranges := range slices.Chunk(planRanges(chunks, mergeSpan), requests/2) {
		read := make([][]byte, len(ranges))
		err := forEach(s.w.ctx, len(ranges), requests, func(ctx context.Context, i int) (err error) {
			if read[i], err = r.readPack(ctx, ranges[i].pack, ranges[i].start, ranges[i].end-ranges[i].start); errors.Is(err, ErrCorrupt) {
				return nil
			}
			return err
		})
		if err != nil {
			return copied, err
		}
		for i, pr := range ranges {
			for _, n := range pr.members {
				if c, at := chunks[n], int64(chunks[n].Offset)-pr.start; at+int64(c.Stored) <= int64(len(read[i])) {
					copied += s.keep(c, read[i][at:][:c.Stored])
				}
			}
		}
	}
	return copied, s.w.packer.err()
}

func (s *salvager) keep(c Chunk, stored []byte) int64 {
	if !s.lacks(c) {
		return 0
	}
	if _, err := DecodeChunk(c, stored); err != nil {
		return 0
	}
	s.w.packer.place(&c, stored)
	s.have[c.Digest] = &c
	return int64(len(stored))
}
