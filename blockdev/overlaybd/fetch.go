package overlaybd

import (
	"context"
	"sync"
	"time"

	"aenv/blockdev/internal/distribution"
	"aenv/blockdev/internal/obd"
	"aenv/repo"
)

const (
	maxAhead   = 16 // pages beyond those that a read needs
	maxRequest = 64 // pages
	// fetchTimeout ends a fetch that trickles, since no caller's context can.
	fetchTimeout = 5 * time.Minute
)

// pagedBlob reads a blob through the cache.
type pagedBlob struct {
	remote *Remote
	blob   *distribution.Blob
	size   int64
	id     repo.Digest

	mu      sync.Mutex
	flights map[int64]*flight // by each page that they cover
}

// flight is one request for a run of pages, shared by all who miss them meanwhile.
type flight struct {
	first, end int64
	done       chan struct{}
	data       []byte
	err        error
}

type refetchKey struct{}

// withRefetch tries do again, past the cache, if it met damaged bytes.
func withRefetch(ctx context.Context, do func(context.Context) error) error {
	err := do(ctx)
	if obd.IsFormat(err) {
		return do(context.WithValue(ctx, refetchKey{}, true))
	}
	return err
}

func (b *pagedBlob) key(page int64) pageKey { return pageKey{b.id, page} }

func (b *pagedBlob) read(ctx context.Context, p []byte, off int64) error {
	pages, end := b.remote.pages, roundUp(off+int64(len(p)), pageSize)/pageSize
	if ctx.Value(refetchKey{}) != nil {
		for page := off / pageSize; page < end; page++ {
			pages.forget(b.key(page))
		}
	}
	for len(p) > 0 {
		page := off / pageSize
		data := pages.get(b.key(page), int(min(pageSize, b.size-page*pageSize)))
		if data == nil {
			f, err := b.await(ctx, page, end)
			if err != nil {
				return err
			} else if f == nil {
				continue
			}
			data, page = f.data, f.first
		}
		n := copy(p, data[off-page*pageSize:])
		p, off = p[n:], off+int64(n)
	}
	return nil
}

// await returns a finished flight that covers a page, or nil if the page has
// just arrived in the cache.
func (b *pagedBlob) await(ctx context.Context, page, end int64) (*flight, error) {
	f, err := b.join(page, end)
	if f == nil {
		return nil, err
	}
	select {
	case <-f.done:
		return f, f.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// join starts a flight for the missing pages from page to end and some beyond,
// unless page is under way.
func (b *pagedBlob) join(page, end int64) (*flight, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.has(page) {
		return b.flights[page], nil
	}
	// The longer the run that has been read up to here, the further it is likely to go.
	ahead := int64(1)
	for ahead < maxAhead && b.has(page-ahead) {
		ahead++
	}
	f := &flight{first: page, end: page + 1, done: make(chan struct{})}
	for limit := min(end+ahead, page+maxRequest, roundUp(b.size, pageSize)/pageSize); f.end < limit && !b.has(f.end); {
		f.end++
	}
	if err := b.remote.start(func() { b.fetch(f) }); err != nil {
		return nil, err
	}
	for n := f.first; n < f.end; n++ {
		b.flights[n] = f
	}
	return f, nil
}

func (b *pagedBlob) has(page int64) bool {
	return b.flights[page] != nil || b.remote.pages.knows(b.key(page))
}

func (b *pagedBlob) fetch(f *flight) {
	defer close(f.done)
	ctx, cancel := context.WithTimeout(b.remote.ctx, fetchTimeout)
	defer cancel()
	f.data = make([]byte, min(f.end*pageSize, b.size)-f.first*pageSize)
	f.err = b.blob.ReadAt(ctx, f.data, f.first*pageSize)
	for n := f.first; n < f.end && f.err == nil; n++ {
		rest := f.data[(n-f.first)*pageSize:]
		b.remote.pages.put(b.key(n), rest[:min(len(rest), pageSize)])
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for n := f.first; n < f.end; n++ {
		delete(b.flights, n)
	}
}
