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
	"aenv/server/internal/fault"
)

// labelChecked is when the registry last said what a reference means.
const labelChecked = "checked"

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

// GetOrPull is Get with changes, and takes a name that no template has for an image, if it looks like one.
// That is imported and booted once for all callers.
func (c *Catalog) GetOrPull(ctx context.Context, name string, size Size, ch Changes) (Template, error) {
	t, err := c.get(ctx, name, size, ch)
	if !errors.Is(err, fault.ErrNotFound) || !c.opts.Images || !IsImage(name) {
		return t, err
	}
	if template, _ := Split(name); !hasHost.MatchString(name) && CheckName(template) == nil {
		// It is a tag that a template of the node's lacks.
		if versions, failed := c.Versions(ctx, template); len(versions) > 0 || failed != nil && !errors.Is(failed, fault.ErrNotFound) {
			return Template{}, cmp.Or(failed, err)
		}
	}
	key := KeyOf("reference", strings.TrimPrefix(name, registryScheme))
	disk, err := c.share(ctx, key.name(), nil, func(ctx context.Context, _ Log) (repo.Digest, error) { return c.follow(ctx, key, name) })
	if err == nil {
		disk, err = c.change(ctx, disk, ch)
	}
	if err != nil {
		return Template{}, err
	}
	return c.Boot(ctx, name, disk, BootOptions{Size: size})
}

// follow returns the disk of a reference. It asks the registry only when the last answer
// is old, and keeps to that answer while the registry gives no other.
func (c *Catalog) follow(ctx context.Context, key Key, reference string) (repo.Digest, error) {
	known, found, err := c.Recall(ctx, key)
	checked, _ := time.Parse(time.RFC3339, known.Labels[labelChecked]) // or else long ago
	if err != nil || found && (strings.Contains(reference, "@") || time.Since(checked) < c.opts.ImageRecheck) {
		return known.Manifest, err
	}
	disk, err := c.imageDisk(ctx, reference, 0)
	switch {
	case err == nil:
	case found && ctx.Err() == nil:
		c.host.Log.Warn("cannot check an image, and keeps to the one that it has", "image", reference, "error", err)
		disk = known.Manifest
	case errors.Is(err, registry.ErrUnavailable):
		return repo.Digest{}, fault.New(fault.ErrBusy, "%s", err.Error())
	case errors.Is(err, errUnpinned):
		return repo.Digest{}, fault.New(fault.ErrNotFound, "template %.300q does not exist: %s", reference, err.Error())
	default:
		return repo.Digest{}, err
	}
	return disk, c.Remember(ctx, key, disk, map[string]string{labelChecked: time.Now().UTC().Format(time.RFC3339)})
}
