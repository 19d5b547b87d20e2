package template

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"aenv/repo"
)

// A Key names a result that is worth keeping: an import, or the disk after a step.
type Key string

// KeyOf sums up everything that a result depends on. The parts must be fit for JSON.
func KeyOf(parts ...any) Key {
	data, err := json.Marshal(parts)
	if err != nil {
		panic(err)
	}
	return Key(repo.Sum(data).Hex()[:40])
}

func (k Key) name() string { return cacheDir + string(k) }

// Recall returns what Remember noted, if that is still there, and keeps it for longer.
func (c *Catalog) Recall(ctx context.Context, key Key) (ref repo.Ref, found bool, err error) {
	ref, err = c.repo.Resolve(ctx, key.name())
	if err == nil && time.Until(ref.Expires) < c.opts.Retention*9/10 {
		ref, err = c.repo.Expire(ctx, key.name(), time.Now().Add(c.opts.Retention))
	}
	if errors.Is(err, repo.ErrNotFound) || errors.Is(err, repo.ErrCorrupt) {
		return repo.Ref{}, false, nil
	}
	return ref, err == nil, err
}

// Remember keeps a manifest until it has not been recalled for the retention.
func (c *Catalog) Remember(ctx context.Context, key Key, manifest repo.Digest, labels map[string]string) error {
	_, err := c.repo.SetName(ctx, repo.Ref{Name: key.name(), Manifest: manifest, Labels: labels, Expires: time.Now().Add(c.opts.Retention)})
	return err
}
