package repo

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"runtime"
	"slices"
	"strings"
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

// Verify reads everything that the given names or manifest digests need, or all
// names if there are none, and each pack once. Damage goes into the report; an
// error means that the check could not be made. Where the store is writable,
// damaged packs are marked, so that importing or copying the same data again mends
// the names. progress, which may be nil, is told the bytes read so far.
func (r *Repo) Verify(ctx context.Context, names []string, progress func(bytes int64)) (*Report, error) {
	return r.newVerifier(progress).run(ctx, names)
}

// verifier checks each manifest, layer, page and pack once, in parallel. It pins
// nothing, so it reports only the damage that a name still leads to.
type verifier struct {
	repo    *Repo
	meter   meter
	layers  once[Digest, finding]
	pages   once[pageCopy, pageVerdict]
	packs   once[PackID, bool] // whether sound
	tables  *lru.Cache[PackID, []Chunk]
	reading chan struct{} // bounds the whole packs in memory

	mu     sync.Mutex
	causes map[string]string // by key
	damage map[string]*Damage
	// What a repair has to replace.
	badManifests []Digest
	badLayers    []Digest // damaged, or placed in a damaged pack
	badPacks     map[PackID]bool
}

// finding holds the keys of the damaged objects that a manifest or layer needs.
type finding struct {
	touched []string // all of them
	fatal   []string // those that keep it from being read whole
}

func mergeFindings(findings []finding) (all finding) {
	for _, f := range findings {
		all.touched, all.fatal = append(all.touched, f.touched...), append(all.fatal, f.fatal...)
	}
	return finding{distinct(all.touched), distinct(all.fatal)}
}

type pageVerdict struct {
	packs []PackID // that hold its chunks
	keys  []string
	fault error // the placement is wrong, in whichever layer has the page
}

func (r *Repo) newVerifier(progress func(int64)) *verifier {
	return &verifier{
		repo: r, meter: meter{report: progress},
		causes: map[string]string{}, damage: map[string]*Damage{}, badPacks: map[PackID]bool{},
		tables: must(lru.New[PackID, []Chunk](256)), reading: make(chan struct{}, min(runtime.GOMAXPROCS(0), 8)),
	}
}

func (v *verifier) run(ctx context.Context, names []string) (*Report, error) {
	report := &Report{}
	var digests []Digest
	var readable []string
	err := v.eachName(ctx, names, func(ref Ref, err error) error {
		if report.Names++; err == nil {
			digests, readable = append(digests, ref.Manifest), append(readable, ref.Name)
			return nil
		}
		found, err := v.lost(err)
		v.blame(ref.Name, found)
		return err
	})
	if err != nil {
		return nil, err
	}
	var manifests once[Digest, finding]
	found, err := checkEach(ctx, &manifests, digests, v.checkManifest)
	if err != nil {
		return nil, err
	}
	err = forEach(ctx, len(found), requests, func(ctx context.Context, i int) error {
		if found[i].touched != nil && v.moved(ctx, readable[i], digests[i]) {
			found[i] = finding{}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	for i, name := range readable {
		v.blame(name, found[i])
	}
	report.Layers, report.Packs, report.Bytes = len(v.layers.cells), len(v.packs.cells), v.meter.total
	report.Damage = v.sortedDamage()
	return report, nil
}

// moved reports whether a name has left a manifest, whose data may then be collected.
func (v *verifier) moved(ctx context.Context, name string, manifest Digest) bool {
	ref, err := v.repo.Resolve(ctx, name)
	return errors.Is(err, ErrNotFound) || err == nil && ref.Manifest != manifest
}

func (v *verifier) sortedDamage() []Damage {
	all := []Damage{}
	for _, key := range slices.Sorted(maps.Keys(v.damage)) {
		all = append(all, *v.damage[key])
	}
	return all
}

// eachName visits the given names, or all. A digest stands for its own name.
func (v *verifier) eachName(ctx context.Context, names []string, visit func(Ref, error) error) error {
	for _, name := range names {
		var ref Ref
		var err error
		if !strings.HasPrefix(name, digestPrefix) {
			ref, err = v.repo.Resolve(ctx, name)
		} else if ref.Manifest, err = ParseDigest(name); err == nil {
			if _, lost := v.repo.Manifest(ctx, ref.Manifest); errors.Is(lost, ErrNotFound) {
				err = lost // nothing says that it should be there
			}
		}
		ref.Name = name
		if err := visit(ref, err); err != nil {
			return err
		}
	}
	if len(names) == 0 {
		for ref, err := range v.repo.Names(ctx, "", "") {
			if err := visit(ref, err); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkEach returns check's result for each key, running it in parallel for the new ones.
func checkEach[K comparable, V any](ctx context.Context, known *once[K, V], keys []K, check func(context.Context, K) (V, error)) ([]V, error) {
	return known.get(ctx, keys, func(fresh []int, set func(int, V)) error {
		return forEach(ctx, len(fresh), requests, func(ctx context.Context, n int) error {
			value, err := check(ctx, keys[fresh[n]])
			set(fresh[n], value)
			return err
		})
	})
}

// note records damage and returns its key. Any other error is passed on.
func (v *verifier) note(err error) ([]string, error) {
	damage, ok := errors.AsType[*DamageError](err)
	if !ok {
		return nil, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.causes[damage.Key] = cmp.Or(v.causes[damage.Key], damage.Cause.Error())
	return []string{damage.Key}, nil
}

// lost is note for an object without which nothing can be read.
func (v *verifier) lost(err error) (finding, error) {
	keys, err := v.note(err)
	return finding{keys, keys}, err
}

func (v *verifier) blame(name string, found finding) {
	for _, key := range found.touched {
		if v.damage[key] == nil {
			v.damage[key] = &Damage{Key: key, Cause: v.causes[key], Names: []string{}}
		}
	}
	for _, key := range found.fatal {
		v.damage[key].Names = append(v.damage[key].Names, name)
	}
}

func (v *verifier) list(bad *[]Digest, d Digest) {
	v.mu.Lock()
	defer v.mu.Unlock()
	*bad = append(*bad, d)
}

// distrust keeps writers from referring to a pack, and makes a copy replace the
// layers that do.
func (v *verifier) distrust(ctx context.Context, id PackID) {
	v.mu.Lock()
	known := v.badPacks[id]
	v.badPacks[id] = true
	v.mu.Unlock()
	if !known {
		_ = v.repo.store.Put(ctx, damagedDir+id.String(), nil) // only a hint, and the store may be read-only
	}
}

func distinct(keys []string) []string {
	slices.Sort(keys)
	return slices.Compact(keys)
}

func (v *verifier) checkManifest(ctx context.Context, d Digest) (finding, error) {
	m, err := v.repo.Manifest(ctx, d)
	if errors.Is(err, ErrNotFound) {
		err = v.repo.damaged(manifestKey(d), errMissing)
	}
	if err != nil {
		v.list(&v.badManifests, d)
		return v.lost(err)
	}
	found, err := checkEach(ctx, &v.layers, m.layers(), v.checkLayer)
	return mergeFindings(found), err
}
