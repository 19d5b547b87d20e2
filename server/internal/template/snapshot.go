package template

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"aenv/repo"
	"aenv/server/internal/fault"
)

// Snapshot is a committed capture of a sandbox.
type Snapshot struct {
	Name, SandboxID string
	Manifest        repo.Digest
	Size            Size      // the sandbox's
	Expires         time.Time // zero is never
}

// Publish names a snapshot. It replaces another snapshot, or an image that was started by its name, but no other template.
func (c *Catalog) Publish(ctx context.Context, s Snapshot) (repo.Ref, error) {
	m, err := c.repo.Manifest(ctx, s.Manifest)
	if err != nil {
		return repo.Ref{}, err
	}
	if m.Machine == nil { // only its image can say what size it had
		w := c.repo.NewWriter(ctx, repo.WriterOptions{})
		defer w.Close()
		m.Image = cmp.Or(m.Image, &repo.Image{})
		m.Image.CPUs, m.Image.MemoryMiB = s.Size.CPUs, s.Size.MemoryMiB
		if s.Manifest, err = w.Commit(m); err != nil {
			return repo.Ref{}, err
		}
	}
	template, _ := Split(s.Name)
	defer c.lock(template)()
	switch old, err := c.repo.Resolve(ctx, s.Name); {
	case err == nil && old.Labels[labelSandbox] == "" && !Follows(old):
		return repo.Ref{}, fault.New(fault.ErrConflict, "%s is a template and no snapshot: choose another name or tag, or delete it first", s.Name)
	case err != nil && !errors.Is(err, repo.ErrNotFound) && !errors.Is(err, repo.ErrCorrupt):
		return repo.Ref{}, err
	}
	labels := map[string]string{labelSandbox: s.SandboxID}
	if m.Machine != nil && !m.Machine.Flushed {
		labels[labelUnflushed] = "true"
	}
	return c.repo.SetName(ctx, repo.Ref{Name: s.Name, Manifest: s.Manifest, Expires: s.Expires, Labels: labels})
}

// Flushed reports whether a snapshot's guest had written its files out.
func Flushed(snapshot repo.Ref) bool { return snapshot.Labels[labelUnflushed] == "" }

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
