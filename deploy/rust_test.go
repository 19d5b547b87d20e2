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

func TestRustMustMatchItsChecksum(t *testing.T) {
	name := "rust-1.95.0-" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH] + "-unknown-linux-gnu"
	packed := pack(t, fstest.MapFS{name + "/install.sh": {Data: []byte(`mkdir "${1#--prefix=}"`)}})
	files := fstest.MapFS{name + ".tar.gz": {Data: packed}, name + ".tar.gz.sha256": {Data: fmt.Appendf(nil, "%x  %s.tar.gz\n", sha256.Sum256(packed), name)}}
	install := func(version, dir string) (string, int, []string) {
		return serve(t, files, "AENV_RUST_URL", dir, "./rust.sh", version, filepath.Join(dir, "rust"))
	}
	output, status, names := install("1.95.0", t.TempDir())
	require.Zero(t, status, output)
	require.Equal(t, []string{"rust"}, names)

	packed[4] ^= 1 // gzip's timestamp: the archive still unpacks
	for version, want := range map[string]string{"1.95.0": "has the checksum", "1.95.1": "cannot download"} {
		output, status, names = install(version, t.TempDir())
		require.Equal(t, 1, status, output)
		require.Contains(t, output, want)
		require.Empty(t, names)
	}
}
