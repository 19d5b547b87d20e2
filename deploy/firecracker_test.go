package deploy_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

const program = "#!/bin/sh\necho Firecracker\n"

var (
	release  = "v1.16.1-" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	member   = "release-" + release + "/firecracker-" + release
	archive  = "v1.16.1/firecracker-" + release + ".tgz"
	checksum = archive + ".sha256.txt"
)

func pack(t *testing.T, files fstest.MapFS) []byte {
	var packed bytes.Buffer
	zw := gzip.NewWriter(&packed)
	tw := tar.NewWriter(zw)
	require.NoError(t, tw.AddFS(files))
	require.NoError(t, tw.Close())
	require.NoError(t, zw.Close())
	return packed.Bytes()
}

// publish lays out a release whose archive holds the program under a name.
func publish(t *testing.T, name string) fstest.MapFS {
	packed := pack(t, fstest.MapFS{
		name: {Data: []byte(program)}, name + ".debug": {Data: []byte("symbols")}, "release-" + release + "/jailer-" + release: {},
	})
	return fstest.MapFS{
		archive:  {Data: packed},
		checksum: {Data: fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(packed), filepath.Base(archive))},
	}
}

func download(t *testing.T, files fstest.MapFS, dir string) (output string, status int, names []string) {
	return serve(t, files, "AENV_FIRECRACKER_URL", dir, "./firecracker.sh", dir)
}

// serve runs a script with a server of these files in a variable. It returns
// the script's output and status, and the names then in dir.
func serve(t *testing.T, files fstest.MapFS, variable, dir string, argv ...string) (output string, status int, names []string) {
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("curl is not installed; `make test` installs it")
	}
	server := httptest.NewServer(http.FileServerFS(files))
	defer server.Close()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), variable + "=" + server.URL}
	out, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, err)
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return string(out), cmd.ProcessState.ExitCode(), names
}

func TestFirecrackerIsInstalledOnce(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new bin")
	output, status, names := download(t, publish(t, member), dir)
	require.Zero(t, status, output)
	require.Equal(t, []string{"firecracker", "jailer"}, names)
	printed, err := exec.Command(filepath.Join(dir, "firecracker")).Output()
	require.NoError(t, err)
	require.Equal(t, "Firecracker\n", string(printed))

	output, status, _ = download(t, fstest.MapFS{}, dir)
	require.Zero(t, status)
	require.Empty(t, output)
}

func TestFirecrackerBadReleaseIsFatal(t *testing.T) {
	flipped, unsummed := publish(t, member), publish(t, member)
	flipped[archive].Data[4] ^= 1 // gzip's timestamp: the archive still unpacks
	unsummed[checksum].Data = nil
	for want, files := range map[string]fstest.MapFS{
		"has the checksum":     flipped,
		"not the published ''": unsummed,
		"holds no firecracker": publish(t, "other"),
	} {
		output, status, names := download(t, files, t.TempDir())
		require.Equal(t, 1, status, output)
		require.Contains(t, output, want)
		require.Empty(t, names)
	}
}

func TestFirecrackerMissingLeavesQEMU(t *testing.T) {
	for _, missing := range []string{archive, checksum} {
		files := publish(t, member)
		delete(files, missing)
		output, status, names := download(t, files, t.TempDir())
		require.Zero(t, status, output)
		require.Regexp(t, "QEMU.*"+missing+" .*404", output)
		require.Equal(t, 1, strings.Count(output, "\n"))
		require.Empty(t, names)
	}
}
