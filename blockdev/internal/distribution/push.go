package distribution

import (
	"context"
	"io"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Pusher writes to a repository's origin, never to its mirrors.
type Pusher struct {
	to     *endpoint
	pusher *remote.Pusher
}

// Pusher fails at once if the origin would refuse an upload.
func (r *Repository) Pusher() (*Pusher, error) {
	to := r.origin()
	if err := remote.CheckPushPermission(to.name.Tag("latest"), authn.DefaultKeychain, to.transport); err != nil {
		return nil, classify(err)
	}
	pusher, err := remote.NewPusher(r.remoteOptions()...)
	return &Pusher{to, pusher}, err
}

// Has reports whether the origin is sure to hold a blob.
func (p *Pusher) Has(ctx context.Context, d v1.Descriptor) bool {
	layer, err := remote.Layer(p.to.name.Digest(d.Digest.String()),
		remote.WithContext(ctx), remote.WithTransport(p.to.transport), remote.WithAuthFromKeychain(authn.DefaultKeychain))
	if err != nil {
		return false
	}
	size, err := layer.Size()
	return err == nil && size == d.Size
}

// Upload stores a blob unless the origin holds it. It calls open for each attempt
// to send it. If from is not nil and on the same registry, it tries a mount first.
func (p *Pusher) Upload(ctx context.Context, d v1.Descriptor, from *Repository, open func() io.ReadCloser) error {
	layer, err := partial.CompressedToLayer(upload{d, open})
	if err != nil {
		return err
	}
	if from != nil && from.origin().name.RegistryStr() == p.to.name.RegistryStr() {
		layer = &remote.MountableLayer{Layer: layer, Reference: from.origin().name.Digest(d.Digest.String())}
	}
	return classify(p.pusher.Upload(ctx, p.to.name, layer))
}

// Tag stores an OCI manifest whose blobs are in place.
func (p *Pusher) Tag(ctx context.Context, tag string, manifest []byte) error {
	return classify(p.pusher.Put(ctx, p.to.name.Tag(tag), rawManifest(manifest)))
}

type upload struct {
	descriptor v1.Descriptor
	open       func() io.ReadCloser
}

func (u upload) Digest() (v1.Hash, error)            { return u.descriptor.Digest, nil }
func (u upload) Size() (int64, error)                { return u.descriptor.Size, nil }
func (u upload) MediaType() (types.MediaType, error) { return u.descriptor.MediaType, nil }
func (u upload) Compressed() (io.ReadCloser, error)  { return u.open(), nil }

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)      { return m, nil }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }
