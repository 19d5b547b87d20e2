package machine

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWriteEtcKeepsTheImagesHosts(t *testing.T) {
	etc := t.TempDir()
	require.NoError(t, os.WriteFile(etc+"/hosts", []byte("127.0.0.1 localhost\n10.0.0.1 db # sandbox"), 0o644))
	require.NoError(t, os.Symlink("/nowhere/hostname", etc+"/hostname"))
	require.NoError(t, os.Symlink("../run/resolv.conf", etc+"/resolv.conf"))
	for range 2 {
		require.NoError(t, writeEtc(etc))
		for name, want := range map[string]string{
			"hosts":       "127.0.0.1 localhost\n10.0.0.1 db # sandbox\n127.0.1.1\tsandbox\n",
			"hostname":    "sandbox\n",
			"resolv.conf": "nameserver 169.254.0.22\n",
		} {
			got, err := os.ReadFile(etc + "/" + name)
			require.NoError(t, err)
			require.Equal(t, want, string(got))
		}
	}
}

func TestWriteEtcWithoutEtc(t *testing.T) {
	etc := t.TempDir() + "/etc"
	require.NoError(t, writeEtc(etc))
	hosts, err := os.ReadFile(etc + "/hosts")
	require.NoError(t, err)
	require.Contains(t, string(hosts), "127.0.0.1\tlocalhost\n")
	require.FileExists(t, etc+"/profile.d/00-aenv-path.sh")
}
