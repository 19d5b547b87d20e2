package template

import (
	"context"
	"errors"
	"strings"

	"golang.org/x/sync/errgroup"

	"aenv/repo"
	"aenv/server/internal/fault"
)

const (
	// maxScan is how many names one page of a listing looks at.
	maxScan = 2000
	// listReads is how many requests a listing has in flight.
	listReads = 16
)

// scan offers the names after a given one, until take refuses one or maxScan
// have passed. It returns where to go on, or "" at the end. It jumps over the
// node's own directories, and leaves out names that are damaged.
func (c *Catalog) scan(ctx context.Context, prefix, after string, take func(repo.Ref) bool) (next string, err error) {
	if after != "" && repo.CheckName(after) != nil {
		return "", fault.New(fault.ErrInvalid, "nextToken is not from this listing")
	}
	seen := 0
jump:
	for {
		for ref, err := range c.repo.Names(ctx, prefix, after) {
			dir := reservedDir(ref.Name)
			switch end := dir + strings.Repeat("z", 100); {
			case err != nil && !errors.Is(err, repo.ErrCorrupt):
				return "", err
			case dir != "" && ref.Name < end:
				after = end
				continue jump
			case seen == maxScan, err == nil && dir == "" && !take(ref):
				return after, nil
			}
			after = ref.Name
			seen++
		}
		return "", nil
	}
}

// Summary is what a listing says of a version.
type Summary struct {
	Version
	Size, MaxSize Size
	DiskBytes     int64
	Image         *repo.Image // may be nil, and must not be changed
}

// Summarize reads the versions' manifests.
func (c *Catalog) Summarize(ctx context.Context, versions []Version) ([]Summary, error) {
	summaries := make([]Summary, len(versions))
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(listReads)
	for i, v := range versions {
		reads.Go(func() (err error) {
			summaries[i].Version = v
			m, ok := c.manifests.Peek(v.Manifest) // a listing must not push out those in use
			if !ok {
				if m, err = c.repo.Manifest(ctx, v.Manifest); errors.Is(err, repo.ErrCorrupt) || errors.Is(err, repo.ErrNotFound) {
					return nil // it is listed all the same, so that it can be removed
				} else if err != nil {
					return err
				}
			}
			root, _ := m.Volume(repo.RootVolume)
			summaries[i].Size, summaries[i].DiskBytes = c.sizeOf(m), root.Size
			if summaries[i].Image = m.Image; m.Image != nil {
				summaries[i].MaxSize = Size{m.Image.MaxCPUs, m.Image.MaxMemoryMiB}
			}
			return nil
		})
	}
	return summaries, reads.Wait()
}

// Tagged returns up to limit names, but for those of builds, and pages as List does.
func (c *Catalog) Tagged(ctx context.Context, after string, limit int) (page []Version, next string, err error) {
	next, err = c.scan(ctx, "", after, func(ref repo.Ref) bool {
		full := len(page) == limit
		if v := (Version{ref}); !full && v.Tag() != "" {
			page = append(page, v)
		}
		return !full
	})
	return page, next, err
}

// List returns the Head of up to limit templates, by name, and the after of the
// next page if there is one. Snapshots are left out. A page may be short, or
// even empty, and not be the last.
func (c *Catalog) List(ctx context.Context, after string, limit int) (page []Version, next string, err error) {
	// A template's tags lie together, but not always next to its bare name.
	// It is listed where the first of all those is.
	const earlier = -1
	places := map[string]int{}
	if template, tag := Split(after); tag != "" {
		places[template] = earlier
	}
	var failed error
	next, err = c.scan(ctx, "", after, func(ref repo.Ref) bool {
		if ref.Labels[labelSandbox] != "" {
			return true
		}
		template, tag := Split(ref.Name)
		at, known := places[template]
		if !known && tag != "" && after != "" {
			var bare repo.Ref
			if bare, failed = c.repo.Resolve(ctx, template); errors.Is(failed, repo.ErrNotFound) {
				failed = nil
			} else if failed != nil {
				return false
			} else if bare.Labels[labelSandbox] == "" {
				at, known, places[template] = earlier, true, earlier
			}
		}
		switch {
		case known && at != earlier:
			page[at] = Head([]Version{page[at], {ref}})
		case known:
		case len(page) == limit:
			return false
		default:
			places[template], page = len(page), append(page, Version{ref})
		}
		return true
	})
	return page, next, errors.Join(err, failed)
}
