package overlaybd

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/blockdev/internal/distribution"
	"aenv/blockdev/internal/obd"
	"aenv/blockdev/registry"
	rt "aenv/blockdev/registry/registrytest"
	"aenv/repo"
)

func startRegistry(t *testing.T) *rt.Registry {
	reg := rt.NewPrivate(t)
	t.Setenv("DOCKER_CONFIG", reg.DockerConfig(t))
	return reg
}

var testImage = &repo.Image{Architecture: "arm64", Env: []string{"A=b"}, User: "user", WorkDir: "/srv"}

// publish also returns the image's layers, and the bytes that were converted.
func (d *disk) publish(repository string, compression Compression) (result Published, layers []repo.RemoteLayer, converted int64) {
	result, err := Publish(d.t.Context(), d.repo, &repo.Manifest{Volumes: []repo.Volume{d.volume}, Image: testImage}, "docker://"+repository+":v1",
		PublishOptions{Compression: compression, Progress: func(n int64) { converted = n }})
	require.NoError(d.t, err)
	from, err := distribution.Open(repository, registry.Options{})
	require.NoError(d.t, err)
	top, raw, err := from.Manifest(d.t.Context(), "v1")
	require.NoError(d.t, err)
	require.Equal(d.t, repository+"@"+top.Digest.String(), result.Image)
	var m v1.Manifest
	require.NoError(d.t, json.Unmarshal(raw, &m))
	config, err := v1.ParseConfigFile(from.Blob(m.Config.Digest, m.Config.Size).Download(d.t.Context()))
	require.NoError(d.t, err)
	require.Equal(d.t, v1.Config{Env: testImage.Env, User: "user", WorkingDir: "/srv"}, config.Config)
	for i, l := range m.Layers {
		require.Equal(d.t, l.Digest.String(), l.Annotations["containerd.io/snapshot/overlaybd/blob-digest"])
		require.Equal(d.t, l.Digest, config.RootFS.DiffIDs[i])
		layers = append(layers, repo.RemoteLayer{Repository: repository, Digest: l.Digest.String(), Size: l.Size})
	}
	return result, layers, converted
}

func newRemote(t *testing.T, cache Cache) *Remote {
	remote := NewRemote(registry.Options{}, cache)
	t.Cleanup(func() { remote.Close() })
	return remote
}

func openRemote(t *testing.T, layers []repo.RemoteLayer) repo.RemoteStack {
	stack, err := newRemote(t, nil).Open(t.Context(), layers)
	require.NoError(t, err)
	return stack
}

func TestPublish(t *testing.T) {
	reg, d := startRegistry(t), newDisk(t, 4<<20)
	d.addLayer(1<<20, 100_000)
	d.addLayer(20_000, 500_000)
	first, layers, _ := d.publish(reg.Host+"/app", Zstd)
	require.Equal(t, Published{first.Image, 2, 2, layers[0].Size + layers[1].Size}, first)
	d.requireBytes(openRemote(t, layers))

	again, _, converted := d.publish(reg.Host+"/app", Zstd)
	require.Equal(t, Published{Image: first.Image, Layers: 2}, again)
	require.Zero(t, converted)

	// Another repository with the same layers knows nothing of their blobs.
	twin := newDisk(t, 4<<20)
	twin.addLayer(1<<20, 100_000)
	twin.addLayer(20_000, 500_000)
	again, _, converted = twin.publish(reg.Host+"/app", Zstd)
	require.Equal(t, Published{Image: first.Image, Layers: 2}, again)
	require.NotZero(t, converted)

	d.addLayer(20_000, 500_000)
	reg.Traffic()
	grown, layers, _ := d.publish(reg.Host+"/app", Zstd)
	require.Equal(t, Published{grown.Image, 3, 1, layers[2].Size}, grown)
	require.InDelta(t, layers[2].Size, reg.Traffic().UploadedBytes, 2000, "a layer and a configuration")
	d.requireBytes(openRemote(t, layers))

	elsewhere, _, _ := d.publish(reg.Host+"/other", Zstd)
	require.Equal(t, 3, elsewhere.UploadedLayers, "what is remembered need not be there")

	t.Setenv("DOCKER_CONFIG", new(rt.Registry).DockerConfig(t))
	for reference, want := range map[string]string{"docker://" + first.Image: "publish to a tag", reg.Host + "/app": "is not docker://", "docker://" + reg.Host + "/app": "credentials"} {
		_, err := Publish(t.Context(), d.repo, &repo.Manifest{Volumes: []repo.Volume{d.volume}}, reference, PublishOptions{})
		require.ErrorContains(t, err, want)
	}
}

func TestLayersOverRemoteOnes(t *testing.T) {
	reg, d := startRegistry(t), newDisk(t, 4<<20)
	d.addLayer(1<<20, 100_000)
	_, foreign, _ := d.publish(reg.Host+"/base", LZ4)
	d.volume.Layers, d.volume.Remote = nil, foreign
	for range 14 {
		d.addLayer(20_000, 1<<20)
	}
	require.Less(t, len(d.volume.Layers), 14, "nothing was shortened")

	reader := d.repo.NewReader(d.repo)
	_, err := reader.Volume(t.Context(), d.volume)
	require.ErrorContains(t, err, "lies on layers in the registry "+reg.Host)
	stack, err := reader.WithRemote(newRemote(t, nil).Open).Volume(t.Context(), d.volume)
	require.NoError(t, err)

	raw, err := os.Create(filepath.Join(t.TempDir(), "raw"))
	require.NoError(t, err)
	defer raw.Close()
	require.NoError(t, raw.Truncate(d.volume.Size))
	require.NoError(t, stack.Export(t.Context(), raw, nil))
	got, err := os.ReadFile(raw.Name())
	require.NoError(t, err)
	require.True(t, bytes.Equal(d.want, got))

	var merged bytes.Buffer
	require.NoError(t, Export(t.Context(), &merged, stack, LZ4, nil))
	d.requireBytes(obd.Stack{openBlob(t, merged.Bytes())})

	mounted, layers, _ := d.publish(reg.Host+"/derived", LZ4)
	require.Equal(t, foreign[0].Digest, layers[0].Digest)
	require.Equal(t, mounted.Layers-1, mounted.UploadedLayers)
	d.requireBytes(openRemote(t, layers))

	copied, layers, _ := d.publish(rt.New(t).Host+"/derived", LZ4)
	require.Equal(t, copied.Layers, copied.UploadedLayers)
	d.requireBytes(openRemote(t, layers))
}

// denseRemote publishes a disk that is all data.
func denseRemote(t *testing.T) (*rt.Registry, *disk, []repo.RemoteLayer) {
	reg, d := startRegistry(t), newDisk(t, 8<<20)
	_, _ = d.source.Read(d.want)
	w := d.repo.NewWriter(t.Context(), repo.WriterOptions{})
	defer w.Close()
	layer := w.NewLayer()
	require.NoError(t, layer.Write(0, d.want))
	digest, err := layer.Finish()
	require.NoError(t, err)
	require.NoError(t, w.Flush())
	d.volume.Layers = []repo.Digest{digest}
	_, layers, _ := d.publish(reg.Host+"/app", LZ4)
	reg.Traffic()
	return reg, d, layers
}

func (d *disk) read(stack repo.RemoteStack, off, n int) error {
	got := make([]byte, n)
	err := stack.ReadAt(d.t.Context(), got, int64(off))
	if err == nil && !bytes.Equal(d.want[off:off+n], got) {
		return fmt.Errorf("wrong bytes at %d", off)
	}
	return err
}

func TestRangeReads(t *testing.T) {
	reg, d, layers := denseRemote(t)
	stack := openRemote(t, layers)
	require.Less(t, reg.Traffic().ReadBytes, int64(300<<10), "opening fetched data")

	var readers errgroup.Group
	for range 32 {
		readers.Go(func() error { return d.read(stack, 1<<20, 4096) })
	}
	require.NoError(t, readers.Wait())
	require.Equal(t, rt.Traffic{Reads: 1, ReadBytes: 2 * pageSize}, reg.Traffic())

	for off := 2 << 20; off < 8<<20; off += 4096 {
		require.NoError(t, d.read(stack, off, 4096))
	}
	require.Less(t, reg.Traffic().Reads, int64(15), "for 96 pages in order")
	require.NoError(t, d.read(stack, 2<<20, 6<<20))
	require.Zero(t, reg.Traffic().Reads)

	stack, err := newRemote(t, memoryCache{newLRU[repo.Digest, []byte](2)}).Open(t.Context(), layers)
	require.NoError(t, err)
	for range 2 {
		reg.Traffic()
		d.requireBytes(stack)
		require.Greater(t, reg.Traffic().ReadBytes, int64(7<<20), "what was evicted is fetched again")
	}
}

func TestFailingRegistry(t *testing.T) {
	reg, d, layers := denseRemote(t)
	stack := openRemote(t, layers)
	var damage atomic.Int64
	reg.Inject(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		answer := httptest.NewRecorder()
		next.ServeHTTP(answer, r)
		if damage.Add(-1) >= 0 {
			clear(answer.Body.Bytes())
		}
		maps.Copy(w.Header(), answer.Header())
		w.WriteHeader(answer.Code)
		_, _ = w.Write(answer.Body.Bytes())
	})
	damage.Store(1)
	require.NoError(t, d.read(stack, 1<<20, 4096), "damage on the way is fetched again")
	damage.Store(2)
	err := d.read(stack, 2<<20, 4096)
	require.ErrorIs(t, err, repo.ErrCorrupt)
	require.ErrorContains(t, err, layers[0].Digest)
	require.NoError(t, d.read(stack, 2<<20, 4096), "damage stayed in the cache")

	for status, lost := range map[int]bool{http.StatusNotFound: true, http.StatusUnauthorized: false} {
		reg.Inject(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			if rt.IsBlobRead(r) {
				w.WriteHeader(status)
			} else {
				next.ServeHTTP(w, r)
			}
		})
		err := d.read(stack, 3<<20, 4096)
		require.ErrorIs(t, err, ErrRemote)
		require.Equal(t, lost, errors.Is(err, repo.ErrCorrupt), err)
	}
	reg.Inject(nil)
	require.NoError(t, d.read(stack, 3<<20, 4096))
}
