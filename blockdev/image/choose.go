package image

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"aenv/repo"
)

// Limits on the documents of an OCI source.
const (
	maxDocument   = 16 << 20 // bytes in an index, a manifest or a configuration
	maxDocuments  = 1024     // indexes and manifests read in choosing an image
	maxIndexDepth = 8
	maxLayers     = 1024
)

// source holds the layers of images. It need not check them.
type source interface {
	layer(v1.Descriptor) (io.ReadCloser, error)
}

// catalog is a source that holds documents too. It refuses any above maxDocument.
type catalog interface {
	source
	manifest(v1.Descriptor) ([]byte, error)
	config(v1.Descriptor) ([]byte, error)
}

// ociImage is an image whose manifest and configuration match their digests.
type ociImage struct {
	source   source
	origin   string // for repo.Image.Source
	digest   v1.Hash
	manifest *v1.Manifest
	config   *v1.ConfigFile
	platform v1.Platform
}

// chooser finds the best image for a platform in nested indexes.
type chooser struct {
	want   v1.Platform
	source catalog

	read   int
	best   *ociImage
	others []string
}

// choose searches the given manifests of an index. Of equal images it takes the first.
func (c *chooser) choose(manifests []v1.Descriptor) (*ociImage, error) {
	switch err := c.search(manifests, 1); {
	case c.best != nil && (err == nil || variant(c.best.platform) == variant(c.want)):
		return c.best, nil
	case err != nil:
		return nil, err
	case len(c.others) == 0:
		return nil, errors.New("the index lists no container image")
	}
	slices.Sort(c.others)
	return nil, fmt.Errorf("no image for the platform %s; there are: %s", c.want, strings.Join(slices.Compact(c.others), ", "))
}

func (c *chooser) search(manifests []v1.Descriptor, depth int) error {
	if depth > maxIndexDepth {
		return fmt.Errorf("indexes nest deeper than the limit of %d", maxIndexDepth)
	}
	for _, d := range manifests {
		var err error
		switch {
		case isAttestation(d), d.Platform != nil && d.Platform.OS != "" && !c.wants(*d.Platform):
		case d.MediaType.IsIndex():
			err = c.searchIndex(d, depth)
		case d.MediaType.IsImage():
			err = c.consider(d)
		}
		if err != nil {
			return fmt.Errorf("manifest %s: %w", d.Digest, err)
		}
	}
	return nil
}

func isAttestation(d v1.Descriptor) bool {
	return d.Annotations["vnd.docker.reference.type"] == "attestation-manifest" || d.Platform != nil && d.Platform.OS == "unknown"
}

// wants reports whether an image for p would be the best so far.
func (c *chooser) wants(p v1.Platform) bool {
	if !runsOn(p, c.want) {
		c.others = append(c.others, p.String())
		return false
	}
	return c.best == nil || variant(normalize(p)) > variant(c.best.platform)
}

func (c *chooser) readManifest(d v1.Descriptor) ([]byte, error) {
	if c.read++; c.read > maxDocuments {
		return nil, fmt.Errorf("the source exceeds the limit of %d manifests", maxDocuments)
	}
	return verified(c.source.manifest, d)
}

func (c *chooser) searchIndex(d v1.Descriptor, depth int) error {
	raw, err := c.readManifest(d)
	if err != nil {
		return err
	}
	m, err := v1.ParseIndexManifest(bytes.NewReader(raw))
	if err != nil {
		return err
	}
	return c.search(m.Manifests, depth+1)
}

func (c *chooser) consider(d v1.Descriptor) error {
	raw, err := c.readManifest(d)
	if err != nil {
		return err
	}
	image := &ociImage{source: c.source, origin: "oci@" + d.Digest.String(), digest: d.Digest}
	if image.manifest, err = v1.ParseManifest(bytes.NewReader(raw)); err != nil {
		return err
	}
	if kind := image.manifest.Config.MediaType; kind != "" && !kind.IsConfig() {
		return nil // a signature or another artifact
	}
	if err := c.readConfig(image); err != nil {
		return fmt.Errorf("configuration %s: %w", image.manifest.Config.Digest, err)
	}
	if d.Platform != nil && d.Platform.OS != "" {
		image.platform = normalize(*d.Platform)
	}
	if c.wants(image.platform) {
		c.best = image
	}
	return nil
}

func (c *chooser) readConfig(image *ociImage) error {
	raw, err := verified(c.source.config, image.manifest.Config)
	if err != nil {
		return err
	}
	config, err := v1.ParseConfigFile(bytes.NewReader(raw))
	if err != nil {
		return err
	}
	image.config, image.platform = config, platformOf(config, c.want)
	return nil
}

// platformOf lets an image that names no platform run on any.
func platformOf(config *v1.ConfigFile, want v1.Platform) v1.Platform {
	return normalize(v1.Platform{OS: cmp.Or(config.OS, want.OS), Architecture: cmp.Or(config.Architecture, want.Architecture), Variant: config.Variant})
}

// verified reads a document and checks it against its digest.
func verified(read func(v1.Descriptor) ([]byte, error), d v1.Descriptor) ([]byte, error) {
	raw, err := read(d)
	if err != nil {
		return nil, err
	}
	return raw, checkDigest("digest", repo.Sum(raw), d.Digest)
}

func checkDigest(kind string, got repo.Digest, want v1.Hash) error {
	if want.Algorithm != "sha256" {
		return fmt.Errorf("%s %q is not SHA-256", kind, want)
	}
	if got.String() != want.String() {
		return fmt.Errorf("content does not match its %s %s: it hashes to %s", kind, want, got)
	}
	return nil
}
