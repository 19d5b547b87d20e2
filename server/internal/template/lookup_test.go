package template

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/posixfs"
	"aenv/runtime"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
)

// idleRuntime can only say what it is, which is all that a booted template needs.
type idleRuntime struct{ runtime.Runtime }

func (idleRuntime) Identity() runtime.Identity { return runtime.Identity{Runtime: "idle"} }

type manifestCounter struct {
	store.Store
	reads atomic.Int64
}

func (s *manifestCounter) Get(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if strings.HasPrefix(key, "manifests/") {
		s.reads.Add(1)
	}
	return s.Store.Get(ctx, key, offset, length)
}

func TestGetFollowsNamesAndRemembersManifests(t *testing.T) {
	ctx := t.Context()
	dir, err := posixfs.Open(t.TempDir())
	require.NoError(t, err)
	counter := &manifestCounter{Store: dir}
	r, err := repo.Init(ctx, counter)
	require.NoError(t, err)
	host := &machine.Host{Runtime: idleRuntime{}}
	c, model := NewCatalog(r, host, Options{Size: Size{1, 128}}), host.Model(1, 128)
	defer c.Close()

	var size int64
	set := func(name string, captured *repo.Machine) repo.Digest {
		size++
		w := r.NewWriter(ctx, repo.WriterOptions{})
		defer w.Close()
		d, err := w.Commit(&repo.Manifest{Volumes: []repo.Volume{{Name: repo.RootVolume, Size: size}}, Machine: captured})
		require.NoError(t, err)
		_, err = r.SetName(ctx, repo.Ref{Name: name, Manifest: d})
		require.NoError(t, err)
		return d
	}
	requireGets := func(want repo.Digest) {
		for range 2 {
			counter.reads.Store(0)
			got, err := c.Get(ctx, "task", Size{})
			require.NoError(t, err)
			require.Equal(t, want, got.Manifest)
		}
		require.Zero(t, counter.reads.Load())
	}
	for range 2 {
		booted := c.bootedName(set("task", nil), model)
		requireGets(set(booted, &model))
		requireGets(set(booted, &model))
		requireGets(set("task", &model))
		requireGets(set(c.bootedName(set("task", nil), model), &model))
	}
	require.NoError(t, r.DeleteName(ctx, "task"))
	_, err = c.Get(ctx, "task", Size{})
	require.ErrorIs(t, err, fault.ErrNotFound)
}
