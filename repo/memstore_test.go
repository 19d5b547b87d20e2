package repo

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo/store"
)

// memStore is a store in memory, for tests that fail, reorder or count requests.
type memStore struct {
	*memObjects
	// around, if set, carries each request out, or not.
	around func(ctx context.Context, op, key string, do func() error) error
}

type memObjects struct {
	mu      sync.Mutex
	objects map[string]memObject
}

type memObject struct {
	data     []byte
	modified time.Time
}

func newMemStore() memStore {
	return memStore{memObjects: &memObjects{objects: map[string]memObject{}}}
}

func (s memStore) do(ctx context.Context, op, key string, do func() error) error {
	locked := func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		return do()
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if s.around != nil {
		return s.around(ctx, op, key, locked)
	}
	return locked()
}

func (s memStore) Put(ctx context.Context, key string, data []byte) error {
	return s.do(ctx, "put", key, func() error {
		s.objects[key] = memObject{bytes.Clone(data), time.Now()}
		return nil
	})
}

func (s memStore) Create(ctx context.Context, key string, data []byte) error {
	return s.do(ctx, "create", key, func() error {
		if _, taken := s.objects[key]; taken {
			return store.ErrExists
		}
		s.objects[key] = memObject{bytes.Clone(data), time.Now()}
		return nil
	})
}

func (s memStore) Get(ctx context.Context, key string, offset, length int64) (data []byte, err error) {
	err = s.do(ctx, "get", key, func() error {
		object, ok := s.objects[key]
		if !ok {
			return fmt.Errorf("%s: %w", key, store.ErrNotFound)
		}
		size := int64(len(object.data))
		if offset < 0 {
			offset = max(0, size+offset)
		}
		offset = min(offset, size)
		data = bytes.Clone(object.data[offset : offset+min(length, size-offset)])
		return nil
	})
	return data, err
}

// List takes a request for every few keys, so that others can act in between.
func (s memStore) List(ctx context.Context, prefix, after string) iter.Seq2[store.Object, error] {
	const pageSize = 5
	return func(yield func(store.Object, error) bool) {
		for more := true; more; {
			var page []store.Object
			err := s.do(ctx, "list", prefix, func() error {
				for key, object := range s.objects {
					if strings.HasPrefix(key, prefix) && key > after {
						page = append(page, store.Object{Key: key, Size: int64(len(object.data)), Modified: object.modified})
					}
				}
				return nil
			})
			if err != nil {
				yield(store.Object{}, err)
				return
			}
			slices.SortFunc(page, func(a, b store.Object) int { return strings.Compare(a.Key, b.Key) })
			more = len(page) > pageSize
			for _, object := range page[:min(len(page), pageSize)] {
				if after = object.Key; !yield(object, nil) {
					return
				}
			}
		}
	}
}

func (s memStore) Delete(ctx context.Context, key string) error {
	return s.do(ctx, "delete", key, func() error {
		delete(s.objects, key)
		return nil
	})
}

func (memStore) String() string { return "memory" }

func (s memStore) keys(prefix string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.objects)), func(key string) bool { return !strings.HasPrefix(key, prefix) })
}

func (s memStore) bytes(prefix string) (total int) {
	for _, key := range s.keys(prefix) {
		total += len(s.objects[key].data)
	}
	return total
}

// clone copies the store as it is, with every object written now.
func (s memStore) clone() memStore {
	c := newMemStore()
	for key, object := range s.objects {
		c.objects[key] = memObject{object.data, time.Now()}
	}
	return c
}

// through opens the same repository with another way of carrying requests out.
func (s memStore) through(around func(ctx context.Context, op, key string, do func() error) error) *Repo {
	s.around = around
	return &Repo{store: s}
}

func newMemRepo(t testing.TB) (*Repo, memStore) {
	s := newMemStore()
	r, err := Init(t.Context(), s)
	require.NoError(t, err)
	return r, s
}

// noise returns bytes that neither compress nor repeat.
func noise(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// publish stores data as a name's root disk, as an import does.
func publish(ctx context.Context, r *Repo, name string, data []byte) (Ref, error) {
	w := r.NewWriter(ctx, WriterOptions{})
	defer w.Close()
	if err := w.Borrow(name); err != nil {
		return Ref{}, err
	}
	l := w.NewLayer()
	l.Bottom = true
	if err := l.Write(0, data); err != nil {
		return Ref{}, err
	}
	layer, err := l.Finish()
	if err != nil {
		return Ref{}, err
	}
	d, err := w.Commit(&Manifest{Volumes: []Volume{{Name: RootVolume, Size: int64(len(data)), Layers: []Digest{layer}}}})
	if err == nil {
		err = r.Offer(ctx, d)
	}
	if err != nil {
		return Ref{}, err
	}
	return r.SetName(ctx, Ref{Name: name, Manifest: d})
}

func mustPublish(t testing.TB, r *Repo, name string, data []byte) Ref {
	t.Helper()
	ref, err := publish(t.Context(), r, name, data)
	require.NoError(t, err)
	return ref
}

func openRoot(ctx context.Context, r *Repo, manifest Digest) (*Stack, error) {
	m, err := r.Manifest(ctx, manifest)
	if err != nil {
		return nil, err
	}
	return r.NewReader(r).Volume(ctx, m.Volumes[0])
}

func readAll(ctx context.Context, s *Stack) ([]byte, error) {
	data := make([]byte, s.Size())
	return data, s.ReadAt(ctx, data, 0)
}

// contents returns a name's root disk.
func contents(ctx context.Context, r *Repo, name string) ([]byte, error) {
	ref, err := r.Resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	s, err := openRoot(ctx, r, ref.Manifest)
	if err != nil {
		return nil, err
	}
	return readAll(ctx, s)
}

func requireContents(t testing.TB, r *Repo, name string, want []byte) {
	t.Helper()
	got, err := contents(t.Context(), r, name)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "%s has other contents", name)
}
