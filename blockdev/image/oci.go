package image

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"aenv/blockdev/image/internal/tree"
	"aenv/blockdev/internal/obd"
	"aenv/repo"
)

// fromOCI imports an image, reading only the layers that are not remembered.
func (im *importer) fromOCI(image *ociImage) (*repo.Manifest, error) {
	if native, err := obd.NativeLayers(image.manifest); err != nil {
		return nil, err
	} else if len(native) > 0 {
		return im.fromNative(image, native)
	}
	layers, diffIDs := image.manifest.Layers, image.config.RootFS.DiffIDs
	switch {
	case len(layers) > maxLayers:
		return nil, fmt.Errorf("%d layers exceed the limit of %d", len(layers), maxLayers)
	case len(layers) != len(diffIDs):
		return nil, fmt.Errorf("the manifest has %d layers, but the configuration has %d diff IDs", len(layers), len(diffIDs))
	}
	var size int64
	for _, d := range layers {
		size += 3 * d.Size // once decompressed
	}
	t, err := im.newTree(size)
	if err != nil {
		return nil, err
	}
	for i, d := range layers {
		entries, err := im.layerEntries(image.source, d, diffIDs[i], &t.Budget)
		if err == nil {
			err = t.Apply(entries)
		}
		if err != nil {
			return nil, fmt.Errorf("layer %d of %d (%s): %w", i+1, len(layers), cmp.Or(d.Digest, diffIDs[i]), err)
		}
	}
	return im.build(t, image.environment())
}

func (image *ociImage) environment() *repo.Image {
	c := image.config.Config
	var health []string
	if c.Healthcheck != nil {
		health = c.Healthcheck.Test
	}
	return &repo.Image{
		Source: image.origin, Architecture: image.config.Architecture,
		Env: c.Env, User: c.User, WorkDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd, Shell: c.Shell, OnBuild: c.OnBuild, Health: health,
	}
}

func (im *importer) layerEntries(from source, d v1.Descriptor, diffID v1.Hash, budget *tree.Budget) ([]tree.Entry, error) {
	// A remembered layer is a hint: whatever is wrong with it, the blob will do.
	trial := *budget
	if entries, err := im.recall(diffID, &trial); err == nil {
		*budget = trial
		return entries, nil
	}
	blob, err := from.layer(d)
	if err != nil {
		return nil, err
	}
	defer blob.Close()
	before := im.w.Stats()
	entries, err := im.convert(blob, d, diffID, budget)
	if err != nil {
		return nil, err
	}
	if after := im.w.Stats(); after.NewBytes-before.NewBytes < after.SharedBytes-before.SharedBytes && im.firstSight(diffID, entries) {
		return entries, nil
	}
	return entries, im.remember(diffID, entries)
}

// convert reads a layer's blob to its end, and checks its diff ID, and its digest
// if it has one.
func (im *importer) convert(blob io.Reader, d v1.Descriptor, diffID v1.Hash, budget *tree.Budget) ([]tree.Entry, error) {
	blobHash, plainHash := sha256.New(), sha256.New()
	stored := io.TeeReader(im.watch(io.LimitReader(blob, d.Size+1)), blobHash)
	plain, err := decompress(stored)
	if err != nil {
		return nil, err
	}
	defer plain.Close()
	entries, err := tree.ReadTar(im.ctx, io.TeeReader(plain, plainHash), tree.Verified, im.w, budget)
	if err != nil {
		return nil, err
	}
	if _, err := io.Copy(io.Discard, stored); err != nil {
		return nil, err
	}
	if err := checkDigest("digest", repo.Digest(blobHash.Sum(nil)), d.Digest); err != nil && d.Digest != (v1.Hash{}) {
		return nil, err
	}
	return entries, checkDigest("diff ID", repo.Digest(plainHash.Sum(nil)), diffID)
}
