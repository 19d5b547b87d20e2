package template

import (
	"context"
	"strings"
	"time"

	"aenv/repo"
	"aenv/server/internal/fault"
)

// The node keeps names of its own in two directories.
const (
	bootedDir = "booted/"
	// PausedDir holds each durable paused sandbox, by its ID.
	PausedDir = "sandboxes/"
)

const (
	labelTemplate = "template" // the name that was booted
	labelSandbox  = "sandbox"  // the sandbox that a snapshot was taken of
)

// CheckName refuses a name that a client may not set or delete.
func CheckName(name string) error {
	if err := repo.CheckName(name); err != nil {
		return fault.New(fault.ErrInvalid, "%w", err)
	}
	if strings.HasPrefix(name, bootedDir) || strings.HasPrefix(name, PausedDir) {
		return fault.New(fault.ErrInvalid, "names under %s and %s belong to the node", bootedDir, PausedDir)
	}
	return nil
}

// Publish names a committed snapshot of a sandbox. A zero expiry is never.
func (c *Catalog) Publish(ctx context.Context, name, sandboxID string, manifest repo.Digest, expires time.Time) (repo.Ref, error) {
	return c.repo.SetName(ctx, repo.Ref{Name: name, Manifest: manifest, Expires: expires, Labels: map[string]string{labelSandbox: sandboxID}})
}

// Delete removes a template's name. Sandboxes made from it go on.
func (c *Catalog) Delete(ctx context.Context, name string) error {
	if _, err := c.Find(ctx, name); err != nil {
		return err
	}
	if err := CheckName(name); err != nil {
		return err
	}
	return absent(name, c.repo.DeleteName(ctx, name))
}

// SnapshotFilter narrows a listing. Empty fields match everything.
type SnapshotFilter struct {
	SandboxID string
	Name      string // with any tag, unless it has one
	After     string // the last name of the previous page
}

// Snapshots returns up to limit snapshots, and whether more follow.
func (c *Catalog) Snapshots(ctx context.Context, f SnapshotFilter, limit int) (page []repo.Ref, more bool, err error) {
	if f.After != "" && repo.CheckName(f.After) != nil {
		return nil, false, fault.New(fault.ErrInvalid, "nextToken is not from this listing")
	}
	for ref, err := range c.repo.Names(ctx, strings.TrimSuffix(f.Name, defaultTag), f.After) {
		if err != nil {
			return nil, false, err
		}
		source, id := ref.Labels[labelSandbox], SnapshotID(ref.Name)
		if source == "" || f.SandboxID != "" && f.SandboxID != source || f.Name != "" && id != f.Name && !strings.HasPrefix(id, f.Name+":") {
			continue
		}
		if len(page) == limit {
			return page, true, nil
		}
		page = append(page, ref)
	}
	return page, false, nil
}

const defaultTag = ":default"

// SnapshotID spells a name as E2B does, always with a tag.
func SnapshotID(name string) string {
	if strings.Contains(name[strings.LastIndexByte(name, '/')+1:], ":") {
		return name
	}
	return name + defaultTag
}
