package e2e

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
)

func TestSandboxFromRegistryByRanges(t *testing.T) {
	needGuests(t)
	reg, mirror := registrytest.NewPrivate(t), registrytest.New(t)
	t.Setenv("DOCKER_CONFIG", reg.DockerConfig(t))
	image := "docker://" + reg.Host + "/base:v1"
	var published struct{ UploadedBytes int64 }
	require.NoError(t, json.Unmarshal([]byte(sharedNode(t).aenvRepo(t, "publish", "--json", "base", image)), &published))

	n := newNode(t, "[registry]\nmirrors = ['"+mirror.Host+"']\n", "DOCKER_CONFIG="+reg.DockerConfig(t))
	n.aenvRepo(t, "import", "--lazy", image, "lazy")
	require.Less(t, treeBytes(n.repo()), int64(16<<10))

	b := n.create(t, "lazy")
	b.startCounter()
	require.Equal(t, "1", b.run(count))
	b.run("echo written >~/file && sync")
	b.pause()
	b.awaitDurable()
	b.resume()
	require.Equal(t, "2", b.run(count))
	require.Equal(t, "written", b.run("dd if=~/file iflag=direct status=none"))
	const unread = "sha256sum /usr/bin/tsort"
	require.Equal(t, sharedNode(t).create(t, "base").run(unread), b.run(unread))

	traffic := reg.Traffic()
	t.Logf("fetched %d of %d bytes in %d requests", traffic.ReadBytes, published.UploadedBytes, traffic.Reads)
	require.Less(t, traffic.ReadBytes, published.UploadedBytes/3)
	require.NotZero(t, mirror.Traffic().Reads, "the node's settings did not reach the block server")
}
