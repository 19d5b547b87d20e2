package image

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"

	"aenv/repo"
)

// The annotations that name an image in a layout, the standard one first.
var nameAnnotations = []string{"org.opencontainers.image.ref.name", "io.containerd.image.name"}

// fromLayout imports an image from an OCI layout, given as DIR or DIR:TAG.
func (im *importer) fromLayout(source string, platform v1.Platform) (*repo.Manifest, error) {
	dir, tag := splitTag(source, os.FileInfo.IsDir)
	if isRegular(dir) {
		return im.fromArchive(source, platform)
	} else if dir == "" {
		return nil, errors.New("no directory is named: use oci:DIR or oci:DIR:TAG")
	}
	if err := checkDocument(filepath.Join(dir, "index.json")); err != nil {
		return nil, fmt.Errorf("not an OCI layout: %w", err)
	}
	index, err := layout.ImageIndexFromPath(dir)
	if err != nil {
		return nil, err
	}
	top, err := index.IndexManifest()
	if err != nil {
		return nil, fmt.Errorf("index.json: %w", err)
	}
	image, err := chooseInLayout(layoutSource(dir), top, tag, platform)
	if err != nil {
		return nil, err
	}
	return im.fromOCI(image)
}

func chooseInLayout(blobs catalog, top *v1.IndexManifest, tag string, platform v1.Platform) (*ociImage, error) {
	tagged, err := withTag(top.Manifests, tag)
	if err != nil {
		return nil, err
	}
	return (&chooser{want: platform, source: blobs}).choose(tagged)
}

// splitTag takes the longest prefix that names a fitting file, as both parts may hold colons.
func splitTag(source string, fits func(os.FileInfo) bool) (path, tag string) {
	for end := len(source); end > 0; end = strings.LastIndexByte(source[:end], ':') {
		if info, err := os.Stat(source[:end]); err == nil && fits(info) {
			return source[:end], strings.TrimPrefix(source[end:], ":")
		}
	}
	path, tag, _ = strings.Cut(source, ":")
	return path, tag
}

// layoutSource is the directory of an OCI layout.
type layoutSource string

func (dir layoutSource) layer(d v1.Descriptor) (io.ReadCloser, error) {
	return layout.Path(dir).Blob(d.Digest)
}

func (dir layoutSource) manifest(d v1.Descriptor) ([]byte, error) {
	if err := checkDocument(filepath.Join(string(dir), blobPath(d))); err != nil {
		return nil, err
	}
	return layout.Path(dir).Bytes(d.Digest)
}

func (dir layoutSource) config(d v1.Descriptor) ([]byte, error) { return dir.manifest(d) }

// archivedLayout is an OCI layout in a tar.
type archivedLayout struct{ *archive }

func blobPath(d v1.Descriptor) string { return "blobs/" + d.Digest.Algorithm + "/" + d.Digest.Hex }

func (a archivedLayout) layer(d v1.Descriptor) (io.ReadCloser, error) {
	f, err := a.open(blobPath(d))
	return io.NopCloser(f), err
}

func (a archivedLayout) manifest(d v1.Descriptor) ([]byte, error) { return a.document(blobPath(d)) }
func (a archivedLayout) config(d v1.Descriptor) ([]byte, error)   { return a.manifest(d) }

// checkDocument refuses a file that should not be read into memory whole.
func checkDocument(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", path)
	case info.Size() > maxDocument:
		return fmt.Errorf("%s exceeds the limit of %d MiB", path, maxDocument>>20)
	}
	return nil
}

// withTag returns the manifests that have a tag, or all if the layout has no tags to choose from.
func withTag(manifests []v1.Descriptor, tag string) ([]v1.Descriptor, error) {
	var names []string
	var exact, suffixed []v1.Descriptor
	named := map[v1.Hash]bool{}
	for _, d := range manifests {
		for _, key := range nameAnnotations {
			if name := d.Annotations[key]; name != "" && name == tag {
				exact = append(exact, d)
			} else if strings.HasSuffix(name, ":"+tag) {
				suffixed = append(suffixed, d)
			}
		}
		if name := d.Annotations[nameAnnotations[0]]; name != "" {
			names, named[d.Digest] = append(names, name), true
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	switch {
	case tag == "" && len(names) > 1 && len(named) > 1:
		return nil, fmt.Errorf("the layout has several tags, %q: choose one with oci:DIR:TAG or oci-archive:FILE:TAG", names)
	case tag == "":
		return manifests, nil
	case len(exact) > 0:
		return exact, nil
	case len(suffixed) > 0:
		return suffixed, nil
	}
	return nil, fmt.Errorf("the layout has no tag %q, only %q", tag, names)
}
