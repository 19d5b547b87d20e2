package repo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
)

// checkLayer believes damage only if the layer has not been repacked meanwhile.
func (v *verifier) checkLayer(ctx context.Context, d Digest) (found finding, err error) {
	var checked []PackID
	for {
		l, err := v.repo.layer(ctx, d)
		if err != nil {
			v.list(&v.badLayers, d)
			return v.lost(err)
		}
		if found.touched != nil && slices.Equal(l.packs, checked) {
			v.list(&v.badLayers, d)
			return found, nil
		}
		if found, err = v.checkPlacement(ctx, l); err != nil || found.touched == nil {
			return found, err
		}
		checked = l.packs
	}
}

func (v *verifier) checkPlacement(ctx context.Context, l *layer) (finding, error) {
	sound, err := checkEach(ctx, &v.packs, l.packs, v.checkPack)
	if err != nil {
		return finding{}, err
	}
	verdicts, err := eachPage(ctx, &v.pages, l, func(refs []pageRef) ([]pageVerdict, error) { return v.checkPages(ctx, l.digest, refs) })
	if err != nil {
		return finding{}, err
	}
	listed := map[PackID]bool{}
	var touched, all []string
	for i, id := range l.packs {
		if listed[id] = true; !sound[i] {
			touched = append(touched, id.key())
		}
	}
	for i, verdict := range verdicts {
		fault := verdict.fault
		if n := slices.IndexFunc(verdict.packs, func(id PackID) bool { return !listed[id] }); n >= 0 {
			fault = fmt.Errorf("it does not list pack %s, which it needs", verdict.packs[n])
		}
		if fault != nil {
			v.distrust(ctx, l.pages[i].locations.Pack)
			keys, _ := v.note(v.repo.damaged(layerKey(l.digest), fault))
			all = append(all, keys...)
		}
		all = append(all, verdict.keys...)
	}
	return finding{distinct(append(touched, all...)), distinct(all)}, nil
}

// checkPages reads pages together, and one by one only if that fails.
func (v *verifier) checkPages(ctx context.Context, owner Digest, refs []pageRef) ([]pageVerdict, error) {
	verdicts := make([]pageVerdict, len(refs))
	pages, err := v.repo.readPages(ctx, v.repo, owner, refs)
	switch {
	case err == nil:
		for i := 0; i < len(pages) && err == nil; i++ {
			verdicts[i], err = v.checkChunks(ctx, pages[i].chunks)
		}
	case !errors.Is(err, ErrCorrupt):
	case len(refs) == 1:
		cause := err
		verdicts[0], err = v.checkChunks(ctx, []Chunk{refs[0].index, refs[0].locations})
		if verdicts[0].keys == nil && verdicts[0].fault == nil {
			verdicts[0].fault = cause // both parts are whole, and make no page
		}
	default:
		for i := range refs {
			one, err := v.checkPages(ctx, owner, refs[i:i+1])
			if err != nil {
				return nil, err
			}
			verdicts[i] = one[0]
		}
		return verdicts, nil
	}
	return verdicts, err
}

// checkChunks checks that each chunk lies where it is said to. In a sound pack the
// table vouches for that; in a damaged one the chunk itself is read.
func (v *verifier) checkChunks(ctx context.Context, chunks []Chunk) (verdict pageVerdict, err error) {
	byPack := map[PackID][]Chunk{}
	for _, c := range chunks {
		if byPack[c.Pack] == nil {
			verdict.packs = append(verdict.packs, c.Pack)
		}
		byPack[c.Pack] = append(byPack[c.Pack], c)
	}
	sound, err := checkEach(ctx, &v.packs, verdict.packs, v.checkPack)
	if err != nil {
		return verdict, err
	}
	for i, id := range verdict.packs {
		var stray *Chunk
		if sound[i] {
			stray, err = v.notInTable(ctx, id, byPack[id])
		} else {
			err = v.repo.FetchChunks(ctx, byPack[id], func(int, []byte, []byte) {})
		}
		keys, err := v.note(err)
		if err != nil {
			return verdict, err
		}
		if verdict.keys = append(verdict.keys, keys...); stray != nil {
			v.distrust(ctx, id)
			verdict.fault = fmt.Errorf("it misplaces chunk %s", stray.Digest.Short())
		}
	}
	return verdict, nil
}

// notInTable returns the first of the chunks that the pack does not list.
func (v *verifier) notInTable(ctx context.Context, id PackID, chunks []Chunk) (*Chunk, error) {
	table, ok := v.tables.Get(id)
	if !ok {
		var err error
		if table, err = v.repo.packTable(ctx, id); err != nil {
			return nil, err
		}
		v.tables.Add(id, table)
	}
	for n, c := range chunks {
		i, ok := slices.BinarySearchFunc(table, c, func(a, b Chunk) int { return cmp.Compare(a.Offset, b.Offset) })
		if !ok || table[i] != c {
			return &chunks[n], nil
		}
	}
	return nil, nil
}

// checkPack reads a whole pack, and reports whether it is sound.
func (v *verifier) checkPack(ctx context.Context, id PackID) (bool, error) {
	v.reading <- struct{}{}
	defer func() { <-v.reading }()
	data, err := v.repo.readPack(ctx, id, 0, maxPack)
	if err == nil {
		v.meter.add(int64(len(data)))
		table, cause := checkPackBytes(id, data)
		if cause == nil {
			v.tables.Add(id, table)
			return true, nil
		}
		err = v.repo.damaged(id.key(), cause)
	}
	if _, err = v.note(err); err == nil {
		v.distrust(ctx, id)
	}
	return false, err
}
