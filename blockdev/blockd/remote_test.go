package blockd

import (
	"bytes"
	"net/http"
	"os"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/image"
	"aenv/blockdev/overlaybd"
	rt "aenv/blockdev/registry/registrytest"
	"aenv/repo"
	"aenv/repo/repotest"
)

func TestRemoteLayers(t *testing.T) {
	origin, mirror := rt.New(t), rt.NewPrivate(t)
	t.Setenv("DOCKER_CONFIG", mirror.DockerConfig(t))
	n := newNode(t, func(cfg *Config) { cfg.Registry.Mirrors = []string{mirror.Host} })
	pid := n.status().PID
	n.start()
	require.Equal(t, pid, n.status().PID, "equal settings replaced the server")

	m, err := n.repo.Manifest(n.ctx, n.image.Manifest)
	require.NoError(t, err)
	for _, reg := range []*rt.Registry{origin, mirror} {
		_, err = overlaybd.Publish(n.ctx, n.repo, m, "docker://"+reg.Host+"/disk", overlaybd.PublishOptions{})
		require.NoError(t, err)
	}
	imported, err := image.Import(n.ctx, n.repo, "docker://"+origin.Host+"/disk", "lazy", image.Options{Lazy: true})
	require.NoError(t, err)
	lazy := Source{Manifest: imported.Ref.Manifest}
	origin.Traffic()

	v := n.open(lazy, n.fresh)
	disk, err := os.Open(v.Disks[0])
	require.NoError(t, err)
	got := make([]byte, pageSize)
	_, err = disk.ReadAt(got, 1<<20)
	require.NoError(t, err)
	require.NoError(t, disk.Close())
	require.True(t, bytes.Equal(n.fresh.disk[1<<20:][:pageSize], got))
	require.Less(t, mirror.Traffic().ReadBytes, int64(diskSize/2))
	require.Zero(t, origin.Traffic().Reads)

	// An outage that outlasts the client's own attempts only stalls reads.
	var refusals atomic.Int64
	origin.Inject(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	mirror.Inject(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if refusals.Add(1) <= 7 {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			next.ServeHTTP(w, r)
		}
	})
	n.requireFile(v.Disks[0], n.fresh.disk)
	require.Greater(t, refusals.Load(), int64(7))

	// Zeros in the first layer of the repository have to hide the remote one.
	clear(v.want.disk[:256<<10])
	require.NoError(t, writeAt(v.Disks[0], v.want.disk[:256<<10], 0))
	_, want := v.capture("paused", 1, 3, Seal{})
	v.close()
	committed := n.commit("paused")
	mirror.Traffic()
	n.requireSource(committed, want)
	require.Zero(t, mirror.Traffic().Reads, "runs share the cache")

	_, err = n.repo.SetName(n.ctx, repo.Ref{Name: "paused", Manifest: committed.Manifest})
	require.NoError(t, err)
	other := repotest.New(t)
	_, err = repo.Copy(n.ctx, other, n.repo, "paused", nil)
	require.NoError(t, err)
	m, err = other.Manifest(n.ctx, committed.Manifest)
	require.NoError(t, err)
	root, _ := m.Volume(repo.RootVolume)
	require.Len(t, root.Remote, 1)
	require.Len(t, root.Layers, 1)
}
