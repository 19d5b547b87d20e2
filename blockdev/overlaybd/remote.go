package overlaybd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"aenv/blockdev/internal/distribution"
	"aenv/blockdev/internal/obd"
	"aenv/blockdev/registry"
	"aenv/repo"
)

// A Remote remembers this many logins, and the indexes of this many layers.
const (
	keptRepositories = 256
	keptLayers       = 256
)

// ErrRemote marks a failure to read a remote layer. One that waiting will not
// mend also matches repo.ErrCorrupt.
var ErrRemote = errors.New("remote layer")

// Remote reads remote layers from their registries by ranges. It is safe for
// concurrent use.
type Remote struct {
	options      registry.Options
	pages        *pageStore
	repositories *lru.Cache[string, *distribution.Repository]
	layers       *lru.Cache[repo.RemoteLayer, *obd.Layer]
	opening      singleflight.Group

	// Work that callers share outlives any one of them, and ends at Close.
	ctx    context.Context
	cancel context.CancelFunc
	mu     sync.Mutex
	work   sync.WaitGroup
}

// NewRemote returns a Remote that keeps what it fetches in cache, or in 64 MiB of
// memory if that is nil. The caller must close it.
func NewRemote(options registry.Options, cache Cache) *Remote {
	r := &Remote{
		options: options, pages: newPageStore(cache),
		repositories: newLRU[string, *distribution.Repository](keptRepositories),
		layers:       newLRU[repo.RemoteLayer, *obd.Layer](keptLayers),
	}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	return r
}

func newLRU[K comparable, V any](size int) *lru.Cache[K, V] {
	c, _ := lru.New[K, V](size) // fails only for a size below 1
	return c
}

// Close ends the fetches in flight, and waits for them.
func (r *Remote) Close() error {
	r.mu.Lock()
	r.cancel()
	r.mu.Unlock()
	r.work.Wait()
	return nil
}

// start runs work in the background, unless the Remote is closed.
func (r *Remote) start(work func()) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() == nil {
		r.work.Go(work)
	}
	return r.ctx.Err()
}

// Open is a repo.RemoteOpener. It fetches the layers' indexes, and no data.
func (r *Remote) Open(ctx context.Context, layers []repo.RemoteLayer) (repo.RemoteStack, error) {
	stack := make(obd.Stack, len(layers))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelReads)
	var mu sync.Mutex
	var extents int
	for i, l := range layers {
		group.Go(func() (err error) {
			if stack[i], err = r.layer(ctx, l); err != nil {
				return remoteError(l, err)
			}
			mu.Lock()
			defer mu.Unlock()
			if extents += len(stack[i].Extents); extents > obd.MaxExtents {
				return remoteError(l, distribution.Permanent(fmt.Errorf("the stack exceeds the limit of %d extents", obd.MaxExtents)))
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return stack, nil
}

func (r *Remote) layer(ctx context.Context, l repo.RemoteLayer) (*obd.Layer, error) {
	if layer, ok := r.layers.Get(l); ok || ctx.Err() != nil {
		return layer, ctx.Err()
	}
	opened := r.opening.DoChan(fmt.Sprint(l), func() (any, error) {
		layer, err := r.openLayer(l)
		if err == nil {
			r.layers.Add(l, layer)
		}
		return layer, err
	})
	select {
	case result := <-opened:
		return result.Val.(*obd.Layer), result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (r *Remote) openLayer(l repo.RemoteLayer) (layer *obd.Layer, err error) {
	_, blob, err := r.blob(l)
	if err != nil {
		return nil, distribution.Permanent(err)
	}
	// Only the registry ties a range to its digest, so pages are not shared between hosts.
	host, _, _ := strings.Cut(l.Repository, "/")
	paged := &pagedBlob{remote: r, blob: blob, size: l.Size, id: repo.Sum(fmt.Appendln(nil, host, l.Digest, l.Size)), flights: map[int64]*flight{}}
	err = withRefetch(r.ctx, func(ctx context.Context) (err error) {
		layer, err = obd.Open(ctx, obd.Blob{Read: paged.read, Size: l.Size})
		return err
	})
	if err != nil {
		return nil, err
	}
	read := layer.Read
	layer.Read = func(ctx context.Context, p []byte, off int64) error {
		return remoteError(l, withRefetch(ctx, func(ctx context.Context) error { return read(ctx, p, off) }))
	}
	return layer, nil
}

func (r *Remote) blob(l repo.RemoteLayer) (*distribution.Repository, *distribution.Blob, error) {
	digest, err := v1.NewHash(l.Digest)
	if err != nil {
		return nil, nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	source, ok := r.repositories.Get(l.Repository)
	if !ok {
		if source, err = distribution.Open(l.Repository, r.options); err != nil {
			return nil, nil, err
		}
		r.repositories.Add(l.Repository, source)
	}
	return source, source.Blob(digest, l.Size), nil
}

func remoteError(l repo.RemoteLayer, err error) error {
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%w %s@%s: %w", ErrRemote, l.Repository, l.Digest, err)
	if obd.IsFormat(err) || errors.Is(err, distribution.ErrPermanent) {
		return lost{err}
	}
	return err
}

// lost tells readers not to wait for the layer.
type lost struct{ error }

func (e lost) Unwrap() []error { return []error{e.error, repo.ErrCorrupt} }
