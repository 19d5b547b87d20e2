package e2e

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
	"aenv/repo"
	"aenv/server/api"
)

// building is a build that has been started.
type building struct {
	api.CreatedBuild
	t    *testing.T
	node *node
}

// startBuild builds NAME or NAME:TAG for a small machine, and deletes the template when the test ends.
func (n *node) startBuild(t *testing.T, name string, recipe api.Recipe) building {
	t.Helper()
	return n.startBuildWith(t, api.NewBuild{Name: name, CPUCount: new(int64(1)), MemoryMB: new(int64(256))}, recipe)
}

func (n *node) startBuildWith(t *testing.T, request api.NewBuild, recipe api.Recipe) building {
	t.Helper()
	created, err := n.CreateBuild(t.Context(), request)
	require.NoError(t, err)
	t.Cleanup(func() { _ = n.DeleteTemplate(context.Background(), created.TemplateID) })
	require.NoError(t, n.StartBuild(t.Context(), created.TemplateID, created.BuildID, recipe))
	return building{created, t, n}
}

// wait returns the build's log, and why it failed if it did.
func (b building) wait() (string, *api.BuildFailure) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.t.Context(), patience)
	defer cancel()
	var log strings.Builder
	err := b.node.WaitBuild(ctx, b.TemplateID, b.BuildID, func(e api.BuildLogEntry) { log.WriteString(e.Message + "\n") })
	failure, failed := errors.AsType[*api.BuildFailure](err)
	if !failed {
		require.NoError(b.t, err, "%s", &log)
	}
	return log.String(), failure
}

func (b building) succeeds() (log string) {
	b.t.Helper()
	log, failure := b.wait()
	require.Nil(b.t, failure, log)
	return log
}

func (b building) fails(step, cause string) (log string) {
	b.t.Helper()
	log, failure := b.wait()
	require.NotNil(b.t, failure, log)
	require.Contains(b.t, failure.Message, cause)
	require.Equal(b.t, step, failure.Step, failure.Message)
	return log
}

// awaitLine returns once the running build's log has the line.
func (b building) awaitLine(line string) {
	b.t.Helper()
	await(b.t, line, func() bool {
		status, err := b.node.BuildStatus(b.t.Context(), b.TemplateID, b.BuildID, 0)
		require.NoError(b.t, err)
		require.Equal(b.t, api.BuildBuilding, status.Status, "%+v", status)
		return slices.ContainsFunc(status.LogEntries, func(e api.BuildLogEntry) bool { return strings.HasPrefix(e.Message, line) })
	})
}

func buildStep(kind string, args ...string) api.Step { return api.Step{Type: kind, Args: args} }

// copyStep uploads files, by name, and returns a COPY of them.
func (n *node) copyStep(t *testing.T, files map[string]string, args ...string) api.Step {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	addFiles(t, w, files)
	require.NoError(t, w.Close())
	step := api.Step{Type: api.StepCopy, Args: args, FilesHash: repo.Sum(archive.Bytes()).Hex()}
	upload, err := n.FindUpload(t.Context(), "any", step.FilesHash)
	require.NoError(t, err)
	require.NoError(t, n.Upload(t.Context(), upload, &archive, int64(archive.Len())))
	return step
}

func addFiles(t *testing.T, w *tar.Writer, files map[string]string) {
	for _, path := range slices.Sorted(maps.Keys(files)) {
		require.NoError(t, w.WriteHeader(&tar.Header{Name: path, Mode: 0o644, Size: int64(len(files[path]))}))
		_, err := io.WriteString(w, files[path])
		require.NoError(t, err)
	}
}

var slimFiles = regexp.MustCompile(`^(\./)?(bin|lib|lib64|usr/bin/(sh|dash|bash|cat|chmod|id|stat|sleep)|` +
	`usr/lib(64)?/(.*/)?(ld-linux.*|lib(c|tinfo|selinux|pcre2-8)\.so.*))$`)

// pushSlimImage pushes an image of two shells and five tools, which lacks the account "user".
func pushSlimImage(t *testing.T, reference string, config v1.Config, files map[string]string) {
	t.Helper()
	pushPartOfBase(t, reference, slimFiles, config, files)
}

func pushPartOfBase(t *testing.T, reference string, part *regexp.Regexp, config v1.Config, files map[string]string) {
	t.Helper()
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, Config: config})
	require.NoError(t, err)
	image, err = mutate.AppendLayers(image, static.NewLayer(partOfBase(t, part, files), types.DockerUncompressedLayer))
	require.NoError(t, err)
	ref, err := name.ParseReference(reference)
	require.NoError(t, err)
	require.NoError(t, remote.Write(ref, image, remote.WithAuth(&authn.Basic{Username: registrytest.User, Password: registrytest.Password})))
}

func partOfBase(t *testing.T, part *regexp.Regexp, files map[string]string) []byte {
	t.Helper()
	rootfs, err := os.Open(filepath.Join(assets, "rootfs.tar"))
	require.NoError(t, err)
	defer rootfs.Close()
	var layer bytes.Buffer
	r, w := tar.NewReader(rootfs), tar.NewWriter(&layer)
	for header, err := r.Next(); !errors.Is(err, io.EOF); header, err = r.Next() {
		require.NoError(t, err)
		if part.MatchString(header.Name) {
			require.NoError(t, w.WriteHeader(header))
			_, err = io.Copy(w, r)
			require.NoError(t, err)
		}
	}
	all := map[string]string{
		"etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n", "etc/group": "root:x:0:\napp:x:1000:\n", "usr/local/share/readme": "",
	}
	maps.Copy(all, files)
	addFiles(t, w, all)
	require.NoError(t, w.Close())
	return layer.Bytes()
}
