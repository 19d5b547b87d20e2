package deploy_test

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"runtime"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

func TestNodejsMustMatchItsChecksum(t *testing.T) {
	name := "node-v24.0.0-linux-" + map[string]string{"amd64": "x64", "arm64": "arm64"}[runtime.GOARCH]
	packed := pack(t, fstest.MapFS{name + "/bin/node": {Data: []byte(program)}})
	files := fstest.MapFS{
		"v24.0.0/" + name + ".tar.gz": {Data: packed},
		"v24.0.0/SHASUMS256.txt": {Data: fmt.Appendf(nil, "%x  %s.tar.xz\n%x  %[2]s.tar.gz\n",
			sha256.Sum256(nil), name, sha256.Sum256(packed))},
	}
	install := func(version, dir string) (string, int, []string) {
		return serve(t, files, "AENV_NODEJS_URL", dir, "./nodejs.sh", version, filepath.Join(dir, "nodejs"))
	}

	dir := t.TempDir()
	output, status, names := install("24.0.0", dir)
	require.Zero(t, status, output)
	require.Equal(t, []string{"nodejs"}, names)
	require.FileExists(t, filepath.Join(dir, "nodejs/bin/node"))

	packed[4] ^= 1 // gzip's timestamp: the archive still unpacks
	for version, want := range map[string]string{"24.0.0": "has the checksum", "24.0.1": "cannot download"} {
		output, status, names = install(version, t.TempDir())
		require.Equal(t, 1, status, output)
		require.Contains(t, output, want)
		require.Empty(t, names)
	}
}
