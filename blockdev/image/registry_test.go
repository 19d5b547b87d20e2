package image

import (
	"bytes"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/require"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/blockdev/registry"
	rt "aenv/blockdev/registry/registrytest"
	"aenv/repo"
)

// userImage has a layer that all share, and one with a file that names the user.
func userImage(t *testing.T, architecture, user string) v1.Image {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: architecture, Config: v1.Config{User: user}})
	require.NoError(t, err)
	for _, file := range []it.File{it.Reg("base", "base"), it.Reg("user", user)} {
		layer, err := tarball.LayerFromReader(bytes.NewReader(it.Tar(t, file))) //nolint:staticcheck // the bytes are in memory
		require.NoError(t, err)
		image, err = mutate.AppendLayers(image, layer)
		require.NoError(t, err)
	}
	return image
}

func push(t *testing.T, reference string, what remote.Taggable) string {
	ref, err := name.ParseReference(reference)
	require.NoError(t, err)
	require.NoError(t, remote.Push(ref, what, remote.WithAuth(&authn.Basic{Username: rt.User, Password: rt.Password})))
	return "docker://" + reference
}

// layoutRoot is the root volume that the same files give as an OCI layout.
func layoutRoot(t *testing.T, user string) repo.Volume {
	l, f := newLayout(t), newFixture(t)
	source := l.source(l.image(hostConfig, plainLayer(t, it.Reg("base", "base")), plainLayer(t, it.Reg("user", user))))
	return f.manifest(f.add(source, "a", Options{})).Volumes[0]
}

func TestRegistry(t *testing.T) {
	reg, f := rt.NewPrivate(t), newFixture(t)
	other := userImage(t, "riscv64", "other")
	source := push(t, reg.Host+"/team/app:v1", mutate.AppendManifests(empty.Index,
		mutate.IndexAddendum{Add: other, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: "riscv64"}}},
		mutate.IndexAddendum{Add: userImage(t, "unknown", "attestation"), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "unknown", Architecture: "unknown"}}},
		mutate.IndexAddendum{Add: userImage(t, runtime.GOARCH, "host"), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: runtime.GOARCH}}},
	))
	t.Setenv("DOCKER_CONFIG", new(rt.Registry).DockerConfig(t))
	f.refuse(source, Options{}, "UNAUTHORIZED", "credentials")

	t.Setenv("DOCKER_CONFIG", reg.DockerConfig(t))
	m := f.manifest(f.add(source, "host", Options{}))
	require.Equal(t, "host", m.Image.User)
	require.Equal(t, layoutRoot(t, "host"), m.Volumes[0])

	reg.Traffic()
	byPlatform := f.add(source, "other", Options{Platform: "linux/riscv64"})
	require.EqualValues(t, 2, reg.Traffic().Reads, "only the configuration and the new layer")
	digest, err := other.Digest()
	require.NoError(t, err)
	pinned := "docker://" + reg.Host + "/team/app@" + digest.String()
	require.Equal(t, byPlatform, f.add(pinned, "pinned", Options{Platform: "linux/riscv64"}))

	f.refuse(pinned, Options{}, "no image for the platform", "linux/riscv64")
	f.refuse(source+"0", Options{}, "MANIFEST_UNKNOWN")
	f.refuse("docker://"+reg.Host+"/UPPER", Options{}, "lower case")
	f.refuse(source, Options{Lazy: true}, "only an overlaybd-native image")
	f.refuse("tar:x", Options{Lazy: true}, "only a docker:// source")
}

func TestMirrors(t *testing.T) {
	origin, lacking, mirror, f := rt.New(t), rt.New(t), rt.New(t), newFixture(t)
	t.Setenv("DOCKER_CONFIG", origin.DockerConfig(t))
	image := userImage(t, runtime.GOARCH, "origin")
	source := push(t, origin.Host+"/app:v1", image)
	push(t, mirror.Host+"/cache/app:v1", userImage(t, runtime.GOARCH, "mirror"))
	opts := Options{Registry: registry.Options{Mirrors: []string{lacking.Host, origin.Host + "=" + mirror.Host + "/cache"}}}
	require.Equal(t, "mirror", f.manifest(f.add(source, "a", opts)).Image.User)
	require.Zero(t, origin.Traffic().Reads)
	require.NotZero(t, lacking.Traffic().Reads)

	// A mirror that answers a digest with another manifest is passed over.
	digest, err := image.Digest()
	require.NoError(t, err)
	mirror.Inject(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.URL.Path = strings.Replace(r.URL.Path, digest.String(), "v1", 1)
		next.ServeHTTP(w, r)
	})
	require.Equal(t, "origin", f.manifest(f.add("docker://"+origin.Host+"/app@"+digest.String(), "a", opts)).Image.User)

	mirror.Inject(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusBadGateway) })
	require.Equal(t, "origin", f.manifest(f.add(source, "a", opts)).Image.User)
}

func TestDockerArchive(t *testing.T) {
	f, dir := newFixture(t), t.TempDir()
	write := func(file string, data []byte) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, file), data, 0o600))
		return "docker-archive:" + filepath.Join(dir, file)
	}
	var saved bytes.Buffer
	require.NoError(t, tarball.MultiRefWrite(map[name.Reference]v1.Image{
		name.MustParseReference("app:v1"): userImage(t, runtime.GOARCH, "one"), name.MustParseReference("app:latest"): userImage(t, runtime.GOARCH, "two"),
	}, &saved))
	plain, packed := write("a:b.tar", saved.Bytes()), write("saved.tgz", compress(t, "gzip", saved.Bytes()))
	for source, user := range map[string]string{plain + ":v1": "one", plain + ":docker.io/library/app:v1": "one", packed + ":app": "two"} {
		f := newFixture(t)
		m := f.manifest(f.add(source, "a", Options{}))
		require.Equal(t, user, m.Image.User)
		require.Equal(t, layoutRoot(t, user), m.Volumes[0])
	}
	f.refuse(plain, Options{}, "several images", "app:v1")
	f.refuse(plain+":v2", Options{}, `no image tagged "v2"`)
	f.refuse(plain+":v1", Options{Platform: "linux/riscv64"}, "no image for the platform")
	f.refuse(write("cut.tar", saved.Bytes()[:saved.Len()/2]), Options{}, "not a tar from `docker save`")
	f.refuse(write("junk.gz", compress(t, "gzip", bytes.Repeat([]byte("junk"), 1<<16))), Options{}, "not a tar from `docker save`")
	f.refuse(write("rootfs.tar", it.Tar(t, it.Reg("a", "a"))), Options{}, `no file "manifest.json"`)

	// Docker links equal layers to each other, and does not compress them.
	layer, config := it.Tar(t, it.Reg("a", "a")), hostConfig
	config.RootFS.DiffIDs = []v1.Hash{hashOf(layer)}
	raw, err := json.Marshal(config)
	require.NoError(t, err)
	classic := func(configName string, files ...it.File) string {
		return write("classic.tar", it.Tar(t, append(files, it.Reg(configName, string(raw)),
			it.Reg("manifest.json", `[{"Config": "`+configName+`", "Layers": ["b/layer.tar"]}]`))...))
	}
	named := hashOf(raw).Hex + ".json"
	f.refuse(classic(named, it.Symlink("b/layer.tar", "layer.tar")), Options{}, `no file "b/layer.tar"`)
	f.refuse(classic(named, it.Symlink("b/layer.tar", strings.TrimPrefix(plain, "docker-archive:"))), Options{}, `no file "b/layer.tar"`)
	f.refuse(classic(named, it.Reg("b/layer.tar", string(it.Tar(t, it.Reg("a", "b"))))), Options{}, "does not match its diff ID")
	f.refuse(classic(hashOf(nil).Hex+".json"), Options{}, "does not match its name")
	f.add(classic(named, it.Reg("a/layer.tar", string(layer)), it.Symlink("b/layer.tar", "../a/layer.tar")), "a", Options{})
}

func TestArchivesAreRecognized(t *testing.T) {
	image := userImage(t, runtime.GOARCH, "one")
	var saved bytes.Buffer
	require.NoError(t, tarball.Write(name.MustParseReference("app:v1"), image, &saved))
	dir, err := layout.Write(t.TempDir(), empty.Index)
	require.NoError(t, err)
	require.NoError(t, dir.AppendImage(image))
	oci := filepath.Join(t.TempDir(), "oci.tar")
	it.Run(t, "tar", "-cf", oci, "-C", string(dir), ".")
	layoutTar, err := os.ReadFile(oci)
	require.NoError(t, err)

	defer func(old *os.File) { os.Stdin = old }(os.Stdin)
	want := layoutRoot(t, "one")
	for _, data := range [][]byte{saved.Bytes(), compress(t, "zstd", saved.Bytes()), layoutTar, compress(t, "gzip", layoutTar)} {
		file := tempFile(t, data)
		os.Stdin, err = os.Open(file)
		require.NoError(t, err)
		defer os.Stdin.Close()
		for _, source := range []string{file, "tar:" + file, "tar:-", "oci:" + file, "oci-archive:" + file, "docker-archive:" + file} {
			f := newFixture(t)
			m := f.manifest(f.add(source, "a", Options{}))
			require.Equal(t, []any{"one", want}, []any{m.Image.User, m.Volumes[0]}, source)
		}
		newFixture(t).refuse(tempFile(t, data[:len(data)*2/3]), Options{})
	}

	for _, files := range [][]it.File{
		{it.Reg("manifest.json", `{"name": "a web app"}`)},
		{it.Reg("index.json", "{}"), it.Reg("oci-layout", "{}"), it.Reg("etc/passwd", "")},
	} {
		f := newFixture(t)
		require.Equal(t, "tar", f.manifest(f.add("tar:"+tempFile(t, compress(t, "gzip", it.Tar(t, files...))), "a", Options{})).Image.Source)
	}
}

func TestNativeImage(t *testing.T) {
	blob, reg, f := readFixture(t), rt.New(t), newFixture(t)
	t.Setenv("DOCKER_CONFIG", reg.DockerConfig(t))
	layer := static.NewLayer(it.Tar(t, it.Reg("overlaybd.commit", string(blob))), types.OCIUncompressedLayer)
	digest, err := layer.Digest()
	require.NoError(t, err)
	const prefix = "containerd.io/snapshot/overlaybd/"
	native, err := mutate.Append(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON),
		mutate.Addendum{Layer: layer, Annotations: map[string]string{prefix + "blob-digest": digest.String()}},
		mutate.Addendum{Layer: static.NewLayer([]byte("trace"), types.OCIUncompressedLayer), Annotations: map[string]string{prefix + "acceleration-layer": "yes"}})
	require.NoError(t, err)
	source := push(t, reg.Host+"/app:native", native)
	copied := f.add(source, "copied", Options{})
	requireFixture(t, f.NewReader(f.Repo), f.manifest(copied).Volumes[0])
	reg.Traffic()
	require.Equal(t, copied, f.add(source, "again", Options{}))
	require.EqualValues(t, 1, reg.Traffic().Reads, "only the configuration")

	lazy := f.manifest(f.add(source, "lazy", Options{Lazy: true})).Volumes[0]
	require.Empty(t, lazy.Layers)
	requireFixture(t, remoteReader(t, f), lazy)

	// The native form of an ordinary image hangs off it as a referrer.
	ordinary := mutate.MediaType(userImage(t, runtime.GOARCH, "user"), types.OCIManifestSchema1)
	source = push(t, reg.Host+"/app:ordinary", ordinary)
	m, err := native.Manifest()
	require.NoError(t, err)
	m.ArtifactType, m.Subject = "application/vnd.containerd.overlaybd.native.v1+json", &v1.Descriptor{MediaType: types.OCIManifestSchema1}
	m.Subject.Digest, err = ordinary.Digest()
	require.NoError(t, err)
	push(t, reg.Host+"/app:referrer", rawImage{m})
	require.Equal(t, lazy, f.manifest(f.add(source, "referred", Options{Lazy: true})).Volumes[0])
}

type rawImage struct{ m *v1.Manifest }

func (r rawImage) RawManifest() ([]byte, error)      { return json.Marshal(r.m) }
func (rawImage) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

func TestALoginGoesToTheRegistryAlone(t *testing.T) {
	reg, mirror, f := rt.NewPrivate(t), rt.NewPrivate(t), newFixture(t)
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	source := push(t, reg.Host+"/app:v1", userImage(t, runtime.GOARCH, "own"))
	push(t, mirror.Host+"/app:v1", userImage(t, runtime.GOARCH, "mirrored"))
	options := registry.Options{Mirrors: []string{mirror.Host}}
	_, err := Pin(t.Context(), source, options)
	require.ErrorContains(t, err, "UNAUTHORIZED")

	options.Login = &registry.Login{Username: rt.User, Password: rt.Password}
	pinned, err := Pin(t.Context(), source, options)
	require.NoError(t, err)
	push(t, reg.Host+"/app:v1", userImage(t, runtime.GOARCH, "later"))
	require.Equal(t, "own", f.manifest(f.add(pinned, "a", Options{Registry: options})).Image.User)
}
