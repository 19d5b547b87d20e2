package image

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"aenv/blockdev/internal/spool"
	"aenv/repo"
)

// Limits of what `docker save` wrote.
const (
	maxArchive = 256 << 30 // bytes, once decompressed
	maxMembers = 1 << 16
	maxPath    = 4096
	maxLinks   = 8
)

// archive is a tar from `docker save`, or of an OCI layout. It is indexed here because the library
// scans it anew for each file, and compresses each layer to learn a digest.
type archive struct {
	files map[string]*io.SectionReader
	links map[string]string
}

// fromArchive imports an image given as FILE or FILE:TAG.
func (im *importer) fromArchive(source string, platform v1.Platform) (*repo.Manifest, error) {
	file, tag := splitTag(source, func(info os.FileInfo) bool { return !info.IsDir() })
	if file == "" {
		return nil, errors.New("no file is named: use docker-archive:FILE or docker-archive:FILE:TAG")
	}
	f, err := im.openArchive(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	a, err := indexArchive(f.Reader())
	if err != nil {
		return nil, fmt.Errorf("not a tar from `docker save`: %w", err)
	}
	image, err := a.choose(tag, platform)
	if err != nil {
		return nil, err
	}
	return im.fromOCI(image)
}

// openArchive returns the file itself if it is a plain tar that can be read in any order.
func (im *importer) openArchive(file string) (spool.File, error) {
	f, err := os.Open(file)
	if err != nil {
		return spool.File{}, err
	}
	head := make([]byte, sniffBytes)
	if _, err := f.ReadAt(head, 0); err == nil && sniff(head) == formatTar {
		if size, err := f.Seek(0, io.SeekEnd); err == nil {
			return spool.File{File: f, Size: size}, nil
		}
	}
	defer f.Close()
	plain, err := decompress(im.watch(f))
	if err != nil {
		return spool.File{}, err
	}
	defer plain.Close()
	return spool.New(func(w io.Writer) error { return im.copyArchive(w, plain) })
}

// copyArchive stops where the tar does, so that what is no tar fills no disk.
func (im *importer) copyArchive(w io.Writer, plain io.Reader) error {
	uncounted := &importer{ctx: im.ctx}
	tr := tar.NewReader(io.TeeReader(uncounted.watch(io.LimitReader(plain, maxArchive)), w))
	for total := int64(0); ; {
		h, err := tr.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("not a tar from `docker save`: %w", err)
		}
		if total += min(h.Size, maxArchive) + sniffBytes; total > maxArchive {
			return fmt.Errorf("the archive exceeds the limit of %d GiB", maxArchive>>30)
		}
	}
}

func indexArchive(r *io.SectionReader) (*archive, error) {
	a := &archive{files: map[string]*io.SectionReader{}, links: map[string]string{}}
	tr := tar.NewReader(r)
	for range maxMembers + 1 {
		h, err := tr.Next()
		if errors.Is(err, io.EOF) {
			return a, nil
		} else if err != nil {
			return nil, err
		} else if max(len(h.Name), len(h.Linkname)) > maxPath {
			return nil, fmt.Errorf("a path exceeds the limit of %d bytes", maxPath)
		}
		switch member := path.Clean(h.Name); h.Typeflag {
		case tar.TypeReg:
			start, _ := r.Seek(0, io.SeekCurrent) // cannot fail
			a.files[member] = io.NewSectionReader(r, start, h.Size)
		case tar.TypeSymlink:
			a.links[member] = path.Join(path.Dir(member), h.Linkname)
		case tar.TypeLink:
			a.links[member] = path.Clean(h.Linkname)
		}
	}
	return nil, fmt.Errorf("it exceeds the limit of %d members", maxMembers)
}

// open follows links, inside the archive only.
func (a *archive) open(member string) (*io.SectionReader, error) {
	for at, n := path.Clean(member), 0; at != "" && n <= maxLinks; at, n = a.links[at], n+1 {
		if f := a.files[at]; f != nil {
			return io.NewSectionReader(f, 0, f.Size()), nil
		}
	}
	return nil, fmt.Errorf("the archive has no file %.200q", member)
}

func (a *archive) document(member string) ([]byte, error) {
	f, err := a.open(member)
	if err != nil {
		return nil, err
	} else if f.Size() > maxDocument {
		return nil, fmt.Errorf("%s exceeds the limit of %d MiB", member, maxDocument>>20)
	}
	return io.ReadAll(f)
}

func (a *archive) decode(member string, into any) (repo.Digest, error) {
	raw, err := a.document(member)
	if err != nil {
		return repo.Digest{}, err
	} else if err := json.Unmarshal(raw, into); err != nil {
		return repo.Digest{}, fmt.Errorf("%s: %w", member, err)
	}
	return repo.Sum(raw), nil
}

func (a *archive) choose(tag string, platform v1.Platform) (*ociImage, error) {
	if a.files["manifest.json"] == nil && a.files["index.json"] != nil {
		var index v1.IndexManifest
		if _, err := a.decode("index.json", &index); err != nil {
			return nil, err
		}
		return chooseInLayout(archivedLayout{a}, &index, tag, platform)
	}
	var entries tarball.Manifest
	if _, err := a.decode("manifest.json", &entries); err != nil {
		return nil, fmt.Errorf("not a tar from `docker save`: %w", err)
	}
	entry, err := withRepoTag(entries, tag)
	if err != nil {
		return nil, err
	}
	// The only digests are the configuration's name and the diff IDs in it.
	image := &ociImage{source: a, manifest: new(v1.Manifest), config: new(v1.ConfigFile)}
	id, err := a.decode(entry.Config, image.config)
	if err != nil {
		return nil, err
	}
	if named, err := repo.ParseDigest("sha256:" + strings.TrimSuffix(strings.TrimPrefix(path.Base(entry.Config), "sha256:"), ".json")); err == nil && named != id {
		return nil, fmt.Errorf("configuration %s does not match its name: it hashes to %s", entry.Config, id)
	}
	image.origin, image.platform = "docker-archive@"+id.String(), platformOf(image.config, platform)
	if !runsOn(image.platform, platform) {
		return nil, fmt.Errorf("no image for the platform %s; there are: %s", platform, image.platform)
	}
	for _, member := range entry.Layers[:min(len(entry.Layers), maxLayers+1)] {
		f, err := a.open(member)
		if err != nil {
			return nil, err
		}
		image.manifest.Layers = append(image.manifest.Layers, v1.Descriptor{Size: f.Size(), URLs: []string{member}})
	}
	return image, nil
}

func (a *archive) layer(d v1.Descriptor) (io.ReadCloser, error) {
	f, err := a.open(d.URLs[0])
	return io.NopCloser(f), err
}

// withRepoTag matches a whole reference, or else the part after the colon.
func withRepoTag(entries tarball.Manifest, tag string) (tarball.Descriptor, error) {
	var names []string
	var exact, suffixed []tarball.Descriptor
	want, wantErr := name.NewTag(tag)
	for _, e := range entries {
		names = append(names, e.RepoTags...)
		for _, text := range e.RepoTags {
			if have, err := name.NewTag(text); err == nil && wantErr == nil && have.Name() == want.Name() {
				exact = append(exact, e)
			} else if err == nil && have.TagStr() == tag {
				suffixed = append(suffixed, e)
			}
		}
	}
	found := exact
	if tag == "" {
		found = entries
	} else if len(found) == 0 {
		found = suffixed
	}
	switch {
	case len(found) == 0:
		return tarball.Descriptor{}, fmt.Errorf("the archive has no image tagged %q, only %.200q", tag, names[:min(len(names), 50)])
	case slices.ContainsFunc(found, func(e tarball.Descriptor) bool { return e.Config != found[0].Config }):
		return tarball.Descriptor{}, fmt.Errorf("the archive has several images, %.200q: choose one with docker-archive:FILE:TAG", names[:min(len(names), 50)])
	}
	return found[0], nil
}
