package template

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"aenv/repo"
)

// ColdSpec asks for a machine that boots from images in registries.
type ColdSpec struct {
	Image     string
	DiskBytes int64 // zero means ample
	Size      Size
	Drives    []ColdDrive
}

// ColdDrive is an image that is mounted beside the root.
type ColdDrive struct {
	ID, Image     string
	Path, SubPath string
	ReadOnly      bool
	DiskBytes     int64
}

// Cold returns the template of images as they are, booted once for all callers.
// It asks the registries each time, so a tag that has moved is noticed.
func (c *Catalog) Cold(ctx context.Context, spec ColdSpec) (Template, error) {
	disk, err := c.coldDisk(ctx, spec)
	if err != nil {
		return Template{}, err
	}
	return c.Boot(ctx, spec.Image, disk, BootOptions{Size: spec.Size})
}

func (c *Catalog) coldDisk(ctx context.Context, spec ColdSpec) (repo.Digest, error) {
	disks := append([]ColdDrive{{Image: spec.Image, DiskBytes: spec.DiskBytes}}, spec.Drives...)
	images := make([]repo.Digest, len(disks))
	pulls, pulling := errgroup.WithContext(ctx)
	for i, disk := range disks {
		pulls.Go(func() error {
			pinned, err := c.Pin(pulling, disk.Image, nil)
			if err == nil {
				images[i], err = c.Pull(pulling, pinned, disk.DiskBytes, nil)
			}
			if err != nil && i > 0 {
				return fmt.Errorf("drive %s: %w", disk.ID, err)
			}
			return err
		})
	}
	if err := pulls.Wait(); err != nil {
		return repo.Digest{}, err
	}
	mounts := make([]repo.Drive, len(spec.Drives))
	for i, d := range spec.Drives {
		mounts[i] = repo.Drive{Volume: fmt.Sprint("drive", i+1), Path: d.Path, SubPath: d.SubPath, ReadOnly: d.ReadOnly}
	}
	key := KeyOf("cold", images, mounts)
	ref, found, err := c.Recall(ctx, key)
	if err == nil && !found {
		ref.Manifest, err = c.share(ctx, key.name(), nil, func(ctx context.Context, _ Log) (repo.Digest, error) {
			return c.compose(ctx, key, images, mounts)
		})
	}
	return ref.Manifest, err
}

// compose joins a root image and the images of its mounts into one manifest.
func (c *Catalog) compose(ctx context.Context, key Key, images []repo.Digest, mounts []repo.Drive) (repo.Digest, error) {
	w := c.repo.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	joined := &repo.Manifest{Parent: images[0]}
	for i, digest := range images {
		m, err := w.Hold(digest)
		if err != nil {
			return repo.Digest{}, err
		}
		volume, _ := m.Volume(repo.RootVolume)
		if i == 0 {
			joined.Image = m.Image
		} else {
			volume.Name = mounts[i-1].Volume
		}
		joined.Volumes = append(joined.Volumes, volume)
	}
	joined.Image.User, joined.Image.Drives = cmp.Or(joined.Image.User, "root"), mounts
	digest, err := w.Commit(joined)
	if err != nil {
		return repo.Digest{}, err
	}
	return digest, c.Remember(ctx, key, digest, nil)
}
