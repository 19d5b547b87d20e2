package template

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strings"
	"time"

	"aenv/blockdev/registry"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/fault"
)

// IsImage reports whether a name that is no template's may stand for an image. So that
// a misspelt name runs nobody's image, it needs a scheme, a registry's host, or a
// namespace together with a tag or a digest.
func IsImage(name string) bool {
	_, path, nested := strings.Cut(name, "/")
	_, tag := Split(name)
	switch {
	case strings.HasPrefix(name, registryScheme):
		return true
	case !nested || reservedDir(name) != "" || ":"+tag == defaultTag || IsBuildID(tag):
		return false
	}
	return hasHost.MatchString(name) || strings.ContainsAny(path, ":@")
}

var hasHost = regexp.MustCompile(`^(docker://|(localhost|[\w-]+(\.[\w-]+)+|[\w.-]+:\d+)/)`)

// Follows reports whether a name is an image's that follows its registry, and expires once it is unused.
func Follows(ref repo.Ref) bool { return ref.Labels[labelChecked] != "" }

// FindOrPull is Find, and takes a name that no template has for an image, if it looks like one.
// That is imported once for all callers, and kept under its whole name.
func (c *Catalog) FindOrPull(ctx context.Context, name string) (repo.Ref, error) {
	ref, err := c.Find(ctx, name)
	if c.outdated(name, ref, err) {
		return c.pullByName(ctx, name, err)
	}
	return ref, err
}

// outdated reports whether what Find has said of a name needs the registry's word, or a longer life.
func (c *Catalog) outdated(name string, ref repo.Ref, err error) bool {
	if err != nil {
		return errors.Is(err, fault.ErrNotFound) && c.opts.Images && IsImage(name)
	}
	checked, _ := time.Parse(time.RFC3339, ref.Labels[labelChecked])
	return Follows(ref) && (time.Since(checked) >= c.opts.ImageRecheck && !strings.Contains(ref.Name, "@") || time.Until(ref.Expires) < c.opts.Retention*9/10)
}

// pullByName is given the error of Find, if there was one.
func (c *Catalog) pullByName(ctx context.Context, name string, missing error) (repo.Ref, error) {
	if template, _ := Split(name); missing != nil && !hasHost.MatchString(name) && CheckName(template) == nil {
		// It is a tag that a template of the node's lacks.
		if versions, err := c.Versions(ctx, template); len(versions) > 0 || err != nil && !errors.Is(err, fault.ErrNotFound) {
			return repo.Ref{}, cmp.Or(err, missing)
		}
	}
	whole, err := api.WholeName(name)
	if err == nil {
		err = repo.CheckName(whole)
	}
	if err != nil {
		return repo.Ref{}, fault.New(fault.ErrNotFound, "template %.300q does not exist, and is no image's name: %s", name, err.Error())
	}
	disk, err := c.share(ctx, "follow "+whole, nil, func(ctx context.Context, _ Log) (repo.Digest, error) { return c.follow(ctx, name, whole) })
	return repo.Ref{Name: whole, Manifest: disk}, err
}

// follow names the disk of an image. It keeps to the last answer while the registry gives no other.
func (c *Catalog) follow(ctx context.Context, name, whole string) (repo.Digest, error) {
	defer c.note(whole)()
	known, err := c.repo.Resolve(ctx, whole)
	if err == nil && !c.outdated(whole, known, nil) {
		return known.Manifest, nil
	} else if errors.Is(err, repo.ErrNotFound) || errors.Is(err, repo.ErrCorrupt) { // release 6385af1 kept it in the cache
		known, _, err = c.Recall(ctx, KeyOf("reference", strings.TrimPrefix(name, registryScheme)))
	}
	disk := known.Manifest
	if err != nil {
		return disk, err
	} else if disk.IsZero() || !strings.Contains(whole, "@") {
		disk, err = c.imageDisk(ctx, whole, 0)
	}
	switch {
	case err == nil:
	case !known.Manifest.IsZero() && ctx.Err() == nil:
		c.host.Log.Warn("cannot check an image, and keeps to the one that it has", "image", whole, "error", err)
		disk = known.Manifest
	case errors.Is(err, registry.ErrUnavailable):
		return repo.Digest{}, fault.New(fault.ErrBusy, "%s", err.Error())
	case errors.Is(err, errUnpinned):
		return repo.Digest{}, fault.New(fault.ErrNotFound, "template %.300q does not exist: %s", name, err.Error())
	default:
		return repo.Digest{}, err
	}
	template, _ := Split(whole)
	defer c.lock(template)()
	if built, err := c.repo.Resolve(ctx, whole); err == nil && !Follows(built) { // meanwhile
		return built.Manifest, nil
	}
	now := time.Now().UTC()
	_, err = c.repo.SetName(ctx, repo.Ref{Name: whole, Manifest: disk, Expires: now.Add(c.opts.Retention), Labels: map[string]string{labelChecked: now.Format(time.RFC3339)}})
	return disk, err
}
