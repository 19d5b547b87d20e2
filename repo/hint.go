package repo

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"aenv/repo/store"
)

// Hints only save work. Any of them may be lost or point at something gone.
const (
	recentDir  = "hints/recent/"  // inverted time "-" manifest: the latest imports
	memoDir    = "hints/memo"     // hashed key, holding a manifest's digest
	damagedDir = "hints/damaged/" // packs that nothing new should refer to
	maxRecent  = 16
)

// Offer lists a manifest among the latest imports, whose chunks later ones borrow.
func (r *Repo) Offer(ctx context.Context, manifest Digest) error {
	own := fmt.Sprintf("%s%016x-%s", recentDir, ^uint64(time.Now().UnixNano()), manifest.Hex())
	if err := r.store.Put(ctx, own, nil); err != nil {
		return err
	}
	keys, err := r.listKeys(ctx, recentDir)
	if err != nil {
		return err
	}
	kept := 1
	for _, key := range keys {
		switch {
		case key == own:
		case kept < maxRecent && !strings.HasSuffix(key, manifest.Hex()):
			kept++
		default:
			if err := r.store.Delete(ctx, key); err != nil {
				return err
			}
		}
	}
	return nil
}

// recent returns the latest imports, newest first.
func (r *Repo) recent(ctx context.Context) ([]Digest, error) {
	keys, err := r.listKeys(ctx, recentDir)
	var manifests []Digest
	for _, key := range keys[:min(len(keys), maxRecent)] {
		if d, err := parseRecent(key); err == nil {
			manifests = append(manifests, d)
		}
	}
	return manifests, err
}

func parseRecent(key string) (Digest, error) {
	_, digits, _ := strings.Cut(key, "-")
	return ParseDigest(digestPrefix + digits)
}

func memoKey(key string) string { return shardedKey(memoDir, Sum([]byte(key)).Hex()) }

// Remember notes that a committed manifest is the result of the work that key
// describes. The note does not keep the manifest alive.
func (r *Repo) Remember(ctx context.Context, key string, manifest Digest) error {
	return r.store.Put(ctx, memoKey(key), []byte(manifest.String()))
}

// Recall returns what Remember noted, or ErrNotFound if the work has to be done
// again: the note is gone, or its manifest is gone or known to be damaged.
func (r *Repo) Recall(ctx context.Context, key string) (Digest, error) {
	d, err := r.readMemo(ctx, memoKey(key))
	if err == nil {
		err = r.checkSound(ctx, d)
	}
	if unusable(err) {
		return Digest{}, errorf(ErrNotFound, "%s remembers nothing for %s", r, key)
	}
	return d, err
}

func (r *Repo) readMemo(ctx context.Context, key string) (Digest, error) {
	data, err := r.store.Get(ctx, key, 0, maxRecord)
	if errors.Is(err, store.ErrNotFound) {
		return Digest{}, ErrNotFound
	} else if err != nil {
		return Digest{}, err
	}
	return ParseDigest(string(data))
}

// checkSound returns an error unless a manifest and its layers can be read and
// use no pack that is known to be damaged.
func (r *Repo) checkSound(ctx context.Context, manifest Digest) error {
	m, err := r.Manifest(ctx, manifest)
	if err != nil {
		return err
	}
	damaged, err := r.listPacks(ctx, damagedDir)
	if err != nil {
		return err
	}
	layers := m.layers()
	return forEach(ctx, len(layers), requests, func(ctx context.Context, i int) error {
		l, err := r.layer(ctx, layers[i])
		if err == nil && l.usesAny(damaged) {
			return ErrCorrupt
		}
		return err
	})
}

func (l *layer) usesAny(packs map[PackID]bool) bool {
	return slices.ContainsFunc(l.packs, func(id PackID) bool { return packs[id] })
}

// unusable tells a hint that leads nowhere from a store that is failing.
func unusable(err error) bool {
	return errors.Is(err, ErrNotFound) || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrInvalid) || errors.Is(err, ErrVersion)
}

// listPacks reads a directory of marks that are named after packs.
func (r *Repo) listPacks(ctx context.Context, dir string) (map[PackID]bool, error) {
	keys, err := r.listKeys(ctx, dir)
	packs := map[PackID]bool{}
	for _, key := range keys {
		if id, ok := parsePackID(path.Base(key)); ok {
			packs[id] = true
		}
	}
	return packs, err
}

func (r *Repo) listKeys(ctx context.Context, prefix string) ([]string, error) {
	var keys []string
	for object, err := range r.store.List(ctx, prefix, "") {
		if err != nil {
			return nil, err
		}
		keys = append(keys, object.Key)
	}
	return keys, nil
}
