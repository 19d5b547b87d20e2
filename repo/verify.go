package repo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
)

// Report is the result of Verify.
type Report struct {
	Names  int   `json:"names"`
	Layers int   `json:"layers"`
	Packs  int   `json:"packs"`
	Bytes  int64 `json:"bytes"` // of packs read
	// Damage is sorted by key, and empty if all is well.
	Damage []Damage `json:"damage"`
}

// Damage is one damaged or missing object.
type Damage struct {
	Key   string `json:"key"`
	Cause string `json:"cause"`
	// Names are those of the checked names that cannot be read whole because of it.
	Names []string `json:"names"`
}

// Verify reads everything that the given names need, or all names if there are
// none, and each pack once. Damage goes into the report; an error means that the
// check could not be made. Where the store is writable, damaged packs are marked,
// so that importing or copying the same data again mends the names.
// progress, which may be nil, is told the bytes read so far.
func (r *Repo) Verify(ctx context.Context, names []string, progress func(bytes int64)) (*Report, error) {
	v := verifier{
		repo: r, meter: meter{report: progress},
		damage: map[string]*Damage{}, layers: map[Digest][]string{}, pages: map[pageKey][]string{},
		sound: map[PackID]bool{}, tables: must(lru.New[PackID, []Chunk](256)),
	}
	report := &Report{Damage: []Damage{}}
	check := func(ref Ref, err error) error {
		report.Names++
		return v.checkName(ctx, ref, err)
	}
	for _, name := range names {
		ref, err := r.Resolve(ctx, name)
		ref.Name = name
		if err := check(ref, err); err != nil {
			return nil, err
		}
	}
	if len(names) == 0 {
		for ref, err := range r.Names(ctx, "", "") {
			if err := check(ref, err); err != nil {
				return nil, err
			}
		}
	}
	report.Layers, report.Packs, report.Bytes = len(v.layers), len(v.sound), v.meter.total
	for _, key := range slices.Sorted(maps.Keys(v.damage)) {
		report.Damage = append(report.Damage, *v.damage[key])
	}
	return report, nil
}

// verifier remembers, for each layer and page, the keys of the damaged objects
// that it needs.
type verifier struct {
	repo   *Repo
	meter  meter
	damage map[string]*Damage
	layers map[Digest][]string
	pages  map[pageKey][]string
	sound  map[PackID]bool // of each pack that was read
	tables *lru.Cache[PackID, []Chunk]
}

// note records damage and returns its key. Any other error is passed on.
func (v *verifier) note(err error) ([]string, error) {
	damage, ok := errors.AsType[*DamageError](err)
	if !ok {
		return nil, err
	}
	if v.damage[damage.Key] == nil {
		v.damage[damage.Key] = &Damage{Key: damage.Key, Cause: damage.Cause.Error(), Names: []string{}}
	}
	return []string{damage.Key}, nil
}

func (v *verifier) checkName(ctx context.Context, ref Ref, err error) error {
	var keys []string
	if err == nil {
		keys, err = v.checkManifest(ctx, ref.Manifest)
	} else {
		keys, err = v.note(err)
	}
	for _, key := range distinct(keys) {
		v.damage[key].Names = append(v.damage[key].Names, ref.Name)
	}
	return err
}

func distinct(keys []string) []string {
	slices.Sort(keys)
	return slices.Compact(keys)
}

func (v *verifier) checkManifest(ctx context.Context, d Digest) ([]string, error) {
	m, err := v.repo.Manifest(ctx, d)
	if errors.Is(err, ErrNotFound) {
		err = v.repo.damaged(manifestKey(d), errMissing)
	}
	if err != nil {
		return v.note(err)
	}
	var all []string
	for _, layer := range m.layers() {
		keys, done := v.layers[layer]
		if !done {
			if keys, err = v.checkLayer(ctx, layer); err != nil {
				return nil, err
			}
			v.layers[layer] = keys
		}
		all = append(all, keys...)
	}
	return all, nil
}

func (v *verifier) checkLayer(ctx context.Context, d Digest) ([]string, error) {
	l, err := v.repo.layer(ctx, d)
	if err != nil {
		return v.note(err)
	}
	if err := v.checkPacks(ctx, l.packs); err != nil {
		return nil, err
	}
	listed := map[PackID]bool{}
	for _, id := range l.packs {
		listed[id] = true
	}
	var all []string
	for _, ref := range l.pages {
		key := pageKey{ref.index.Digest, ref.locations.Digest}
		keys, done := v.pages[key]
		if !done || len(keys) > 0 || !v.sound[ref.index.Pack] || !v.sound[ref.locations.Pack] {
			if keys, err = v.checkPage(ctx, d, ref, listed); err != nil {
				return nil, err
			}
			v.pages[key] = keys
		}
		all = append(all, keys...)
	}
	return distinct(all), nil
}

// checkPage checks that each chunk lies where the page says. In a sound pack the
// table vouches for that; in a damaged one the chunk itself is read.
func (v *verifier) checkPage(ctx context.Context, owner Digest, ref pageRef, listed map[PackID]bool) ([]string, error) {
	pages, err := v.repo.readPages(ctx, v.repo, owner, []pageRef{ref})
	if err != nil {
		return v.note(err)
	}
	suspects := map[PackID][]Chunk{}
	for _, c := range pages[0].chunks {
		if listed[c.Pack] && !v.sound[c.Pack] {
			suspects[c.Pack] = append(suspects[c.Pack], c)
			continue
		}
		found := false
		if listed[c.Pack] {
			if found, err = v.inTable(ctx, c); err != nil {
				return v.note(err)
			}
		}
		if !found {
			return v.note(v.repo.damaged(layerKey(owner), fmt.Errorf("it misplaces chunk %s", c.Digest.Short())))
		}
	}
	var all []string
	for _, chunks := range suspects {
		keys, err := v.note(v.repo.FetchChunks(ctx, chunks, func(int, []byte, []byte) {}))
		if err != nil {
			return nil, err
		}
		all = append(all, keys...)
	}
	return all, nil
}

func (v *verifier) inTable(ctx context.Context, c Chunk) (bool, error) {
	table, ok := v.tables.Get(c.Pack)
	if !ok {
		var err error
		if table, err = v.repo.packTable(ctx, c.Pack); err != nil {
			return false, err
		}
		v.tables.Add(c.Pack, table)
	}
	i, ok := slices.BinarySearchFunc(table, c, func(a, b Chunk) int { return cmp.Compare(a.Offset, b.Offset) })
	return ok && table[i] == c, nil
}

// checkPacks reads, in parallel, those of the packs that were not read before.
func (v *verifier) checkPacks(ctx context.Context, ids []PackID) error {
	ids = slices.DeleteFunc(slices.Clone(ids), func(id PackID) bool {
		_, read := v.sound[id]
		return read
	})
	var mu sync.Mutex
	return forEach(ctx, len(ids), min(runtime.GOMAXPROCS(0), 8), func(ctx context.Context, i int) error {
		damage := v.checkPack(ctx, ids[i])
		if errors.Is(damage, ErrCorrupt) {
			_ = v.repo.store.Put(ctx, damagedDir+ids[i].String(), nil) // only a hint, and the store may be read-only
		}
		mu.Lock()
		defer mu.Unlock()
		v.sound[ids[i]] = damage == nil
		_, err := v.note(damage)
		return err
	})
}

func (v *verifier) checkPack(ctx context.Context, id PackID) error {
	data, err := v.repo.readPack(ctx, id, 0, maxPack)
	if err != nil {
		return err
	}
	v.meter.add(int64(len(data)))
	table, err := checkPackBytes(id, data)
	if err != nil {
		return v.repo.damaged(id.key(), err)
	}
	v.tables.Add(id, table)
	return nil
}
