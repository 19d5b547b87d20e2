package main

import (
	"bytes"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
)

func TestExportOverlaybd(t *testing.T) {
	u := newUser(t)
	disk := u.image("disk", 1<<20)
	u.ok("import disk base")
	for _, flag := range []string{"", "--compression zstd", "--compression none"} {
		u.ok("export --format overlaybd base layer " + flag)
		require.True(t, string(u.read("layer")) == u.ok("export --format overlaybd base - "+flag))
		u.ok("import overlaybd:layer back")
		require.True(t, string(disk) == u.ok("export back -"))
	}
	u.fails(2, "export --format qcow2 base x", "not raw or overlaybd")
	u.fails(2, "export --compression zstd base x", "needs --format overlaybd")
	u.fails(2, "publish --compression gzip base x", "not lz4, zstd or none")
}

func TestPublish(t *testing.T) {
	u, reg, mirror := newUser(t), registrytest.New(t), registrytest.New(t)
	disk, ref := u.image("disk", 1<<20), " docker://"+reg.Host+"/disk:v1 "
	u.ok("import disk base")
	require.Contains(t, u.ok("publish --plain-http base"+ref), "Uploaded 1 of 1 layer")
	require.Contains(t, u.ok("publish --json base"+ref), `"uploadedLayers": 0`)

	u.ok("import --mirror " + mirror.Host + ref + "copied")
	require.NotZero(t, mirror.Traffic().Reads)
	require.Contains(t, u.ok("import --lazy"+ref+"lazy"), "must keep them")
	require.Contains(t, u.ok("show lazy"), reg.Host+"/disk@sha256:")
	u.ok("verify")
	for _, name := range []string{"copied", "lazy"} {
		u.ok("export " + name + " out")
		require.True(t, bytes.Equal(disk, u.read("out")), name)
	}

	reg.Inject(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusNotFound) })
	u.fails(1, "export lazy out", "remote layer "+reg.Host, "404")
	require.True(t, bytes.Equal(disk, u.read("out")))
	u.fails(1, "import --mirror https://x"+ref+"a", "leave out https://")
}
