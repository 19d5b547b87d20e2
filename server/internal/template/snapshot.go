package template

import (
	"context"
	"strings"
	"time"

	"aenv/repo"
)

// Publish names a committed snapshot of a sandbox. A zero expiry is never.
func (c *Catalog) Publish(ctx context.Context, name, sandboxID string, manifest repo.Digest, expires time.Time) (repo.Ref, error) {
	return c.repo.SetName(ctx, repo.Ref{Name: name, Manifest: manifest, Expires: expires, Labels: map[string]string{labelSandbox: sandboxID}})
}

// SnapshotFilter narrows a listing. Empty fields match everything.
type SnapshotFilter struct {
	SandboxID string
	Name      string // with any tag, unless it has one
	After     string // the last name of the previous page
}

// Snapshots returns up to limit snapshots, and the After of the next page if
// there is one. A page may be short, or even empty, and not be the last.
func (c *Catalog) Snapshots(ctx context.Context, f SnapshotFilter, limit int) (page []repo.Ref, next string, err error) {
	next, err = c.scan(ctx, strings.TrimSuffix(f.Name, defaultTag), f.After, func(ref repo.Ref) bool {
		source, id := ref.Labels[labelSandbox], SnapshotID(ref.Name)
		if source == "" || f.SandboxID != "" && f.SandboxID != source || f.Name != "" && id != f.Name && !strings.HasPrefix(id, f.Name+":") {
			return true
		}
		if len(page) == limit {
			return false
		}
		page = append(page, ref)
		return true
	})
	return page, next, err
}

// SnapshotID spells a name as E2B does, always with a tag.
func SnapshotID(name string) string {
	if _, tag := Split(name); tag != "" {
		return name
	}
	return name + defaultTag
}
