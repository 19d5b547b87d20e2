package overlaybd

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"aenv/blockdev/internal/distribution"
	"aenv/blockdev/internal/obd"
	"aenv/blockdev/internal/spool"
	"aenv/blockdev/registry"
	"aenv/repo"
)

// PublishOptions adjust Publish. The zero value serves.
type PublishOptions struct {
	Compression Compression
	Registry    registry.Options
	// Progress, if set, is given the total of the bytes compressed so far. Calls
	// do not overlap.
	Progress func(bytes int64)
}

// Published describes an image in a registry.
type Published struct {
	// Image is HOST/PATH@DIGEST.
	Image          string `json:"image"`
	Layers         int    `json:"layers"`
	UploadedLayers int    `json:"uploadedLayers"`
	UploadedBytes  int64  `json:"uploadedBytes"`
}

// Publish makes docker://REF an overlaybd-native image of a snapshot's root disk,
// with one layer for each of the disk's. It uploads only those that the registry
// lacks, and moves the tag last.
func Publish(ctx context.Context, r *repo.Repo, m *repo.Manifest, reference string, opts PublishOptions) (Published, error) {
	root, ok := m.Volume(repo.RootVolume)
	switch layers := len(root.Remote) + len(root.Layers); {
	case !ok || layers == 0:
		return Published{}, errors.New("the snapshot has no root disk, or an empty one")
	case layers > obd.MaxLayers:
		return Published{}, fmt.Errorf("%d layers exceed overlaybd's limit of %d", layers, obd.MaxLayers)
	}
	to, tag, err := distribution.OpenReference(reference, opts.Registry)
	if err = cmp.Or(err, opts.Compression.Check()); err != nil {
		return Published{}, err
	} else if strings.Contains(tag, ":") {
		return Published{}, fmt.Errorf("%s names a digest; publish to a tag", reference)
	}
	p := &publisher{ctx: ctx, repo: r, root: root, opts: opts, remote: NewRemote(opts.Registry, nil)}
	defer p.remote.Close()
	p.reader = r.NewReader(r).WithRemote(p.remote.Open)
	manifest, err := p.run(to, tag, m.Image)
	if err != nil {
		return Published{}, fmt.Errorf("publish to %s: %w", reference, err)
	}
	p.result.Image = to.String() + "@" + repo.Sum(manifest).String()
	return p.result, nil
}

// publisher is the state of one Publish.
type publisher struct {
	ctx    context.Context
	repo   *repo.Repo
	root   repo.Volume
	opts   PublishOptions
	remote *Remote
	reader *repo.Reader
	pusher *distribution.Pusher
	done   int64
	result Published
}

func (p *publisher) run(to *distribution.Repository, tag string, image *repo.Image) (manifest []byte, err error) {
	if p.pusher, err = to.Pusher(); err != nil {
		return nil, err
	}
	layers, err := p.pushLayers()
	if err != nil {
		return nil, err
	}
	config, err := json.Marshal(imageConfig(image, layers))
	if err != nil {
		return nil, err
	}
	d := v1.Descriptor{MediaType: types.OCIConfigJSON, Digest: hashOf(repo.Sum(config)), Size: int64(len(config))}
	if err := p.pusher.Upload(p.ctx, d, nil, func() io.ReadCloser { return io.NopCloser(bytes.NewReader(config)) }); err != nil {
		return nil, err
	}
	if manifest, err = json.Marshal(v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: d, Layers: layers}); err != nil {
		return nil, err
	}
	return manifest, p.pusher.Tag(p.ctx, tag, manifest)
}

func hashOf(d repo.Digest) v1.Hash { return v1.Hash{Algorithm: "sha256", Hex: d.Hex()} }

func imageConfig(image *repo.Image, layers []v1.Descriptor) v1.ConfigFile {
	image = cmp.Or(image, &repo.Image{})
	c := v1.ConfigFile{
		OS: "linux", Architecture: cmp.Or(image.Architecture, runtime.GOARCH), RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: image.Env, User: image.User, WorkingDir: image.WorkDir, Entrypoint: image.Entrypoint, Cmd: image.Cmd},
	}
	for _, d := range layers {
		c.RootFS.DiffIDs = append(c.RootFS.DiffIDs, d.Digest)
	}
	return c
}

func (p *publisher) pushLayers() ([]v1.Descriptor, error) {
	fileSystem, err := p.fileSystem()
	if err != nil {
		return nil, err
	}
	layers := make([]v1.Descriptor, len(p.root.Remote)+len(p.root.Layers))
	for i := range layers {
		if foreign := len(p.root.Remote); i < foreign {
			layers[i], err = p.pushRemote(p.root.Remote[i])
		} else {
			layers[i], err = p.pushOwn(i - foreign)
		}
		if err != nil {
			return nil, fmt.Errorf("layer %d of %d: %w", i+1, len(layers), err)
		}
		layers[i].Annotations = obd.Annotations(layers[i], fileSystem)
	}
	p.result.Layers = len(layers)
	return layers, nil
}

// fileSystem returns "ext4" if the disk has its magic, and otherwise nothing.
func (p *publisher) fileSystem() (string, error) {
	const magicAt, magic = 1080, "\x53\xef"
	stack, err := p.reader.Volume(p.ctx, p.root)
	if err != nil || p.root.Size < magicAt+2 {
		return "", err
	}
	found := make([]byte, len(magic))
	if err := stack.ReadAt(p.ctx, found, magicAt); err != nil || string(found) != magic {
		return "", err
	}
	return "ext4", nil
}

func layerDescriptor(digest repo.Digest, size int64) v1.Descriptor {
	return v1.Descriptor{MediaType: types.OCIUncompressedLayer, Digest: hashOf(digest), Size: size}
}

// pushRemote mounts or copies a blob as it is.
func (p *publisher) pushRemote(l repo.RemoteLayer) (v1.Descriptor, error) {
	digest, err := repo.ParseDigest(l.Digest)
	if err != nil {
		return v1.Descriptor{}, err
	}
	from, blob, err := p.remote.blob(l)
	if err != nil {
		return v1.Descriptor{}, err
	}
	d := layerDescriptor(digest, l.Size)
	return d, p.upload(d, from, func() io.ReadCloser { return blob.Download(p.ctx) })
}

// pushOwn converts the volume's nth layer, unless the registry has what that gave before.
func (p *publisher) pushOwn(n int) (v1.Descriptor, error) {
	view := p.root
	view.Layers = view.Layers[:n+1]
	key := blobKey(view, p.opts.Compression)
	if d, ok := recallBlob(p.ctx, p.repo, key); ok && p.pusher.Has(p.ctx, d) {
		return d, nil
	}
	file, d, err := p.convert(view)
	if err != nil {
		return d, err
	}
	defer file.Close()
	if err := p.upload(d, nil, func() io.ReadCloser { return io.NopCloser(file.Reader()) }); err != nil {
		return d, err
	}
	rememberBlob(p.ctx, p.repo, view, key, d)
	return d, nil
}

// convert makes a blob of the highest layer of view.
func (p *publisher) convert(view repo.Volume) (file spool.File, d v1.Descriptor, err error) {
	var source layerSource
	if source.view, err = p.reader.Volume(p.ctx, view); err != nil {
		return file, d, err
	}
	if top := len(view.Layers) - 1; top+len(view.Remote) > 0 {
		if source.own, err = p.reader.Volume(p.ctx, repo.Volume{Size: view.Size, Layers: view.Layers[top:]}); err != nil {
			return file, d, err
		}
	}
	hash, before := sha256.New(), p.done
	file, err = spool.New(func(w io.Writer) error {
		return source.write(p.ctx, io.MultiWriter(w, hash), p.opts.Compression, func(done, _ int64) {
			if p.done = before + done; p.opts.Progress != nil {
				p.opts.Progress(p.done)
			}
		})
	})
	return file, layerDescriptor(repo.Digest(hash.Sum(nil)), file.Size), err
}

// upload counts a layer only if its bytes had to be sent.
func (p *publisher) upload(d v1.Descriptor, from *distribution.Repository, open func() io.ReadCloser) error {
	var sent atomic.Bool
	err := p.pusher.Upload(p.ctx, d, from, func() io.ReadCloser {
		sent.Store(true)
		return open()
	})
	if sent.Load() {
		p.result.UploadedLayers++
		p.result.UploadedBytes += d.Size
	}
	return err
}
