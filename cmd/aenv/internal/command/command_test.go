package command

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

func TestDurationsAndSizes(t *testing.T) {
	for text, want := range map[string]seconds{"300": 300, "90s": 90, "1h30m": 5400, "7d": 604800, "0.5d": 43200} {
		var s seconds
		require.NoError(t, s.Set(text))
		require.Equal(t, want, s)
	}
	for text, want := range map[string]mebibytes{"512": 512, "512M": 512, "4g": 4096, "1.5GiB": 1536, "2 GB": 2048, "1Ti": 1 << 20} {
		var m mebibytes
		require.NoError(t, m.Set(text))
		require.Equal(t, want, m)
	}
	for _, text := range []string{"", "0", "-5", "soon", "5ms", "d", "G", "0.3", "NaN", "4GG", "512B"} {
		require.Error(t, new(seconds).Set(text), text)
		require.Error(t, new(mebibytes).Set(text), text)
	}
}

func TestNamesOfImages(t *testing.T) {
	for image, want := range map[string]string{
		"ubuntu":                          "ubuntu [default]",
		"ubuntu:latest":                   "ubuntu [default]",
		"python:3.13-slim":                "python [default 3.13-slim]",
		"host.example:5000/team/app":      "app [default]",
		"host.example/app:v1@sha256:abcd": "app [default v1]",
	} {
		var b buildFlags
		b.name, b.tags = nameOf(image)
		require.Equal(t, want, fmt.Sprint(b.request().Name, " ", b.request().Tags))
	}
}

func TestSecretFlags(t *testing.T) {
	file := t.TempDir() + "/file"
	require.NoError(t, os.WriteFile(file, []byte("from a file"), 0o600))
	t.Setenv("TOKEN", "from a variable")
	for flag, want := range map[string]string{
		"id=TOKEN": "from a variable", "id=TOKEN,src=" + file: "from a file", "type=env,id=TOKEN,source=TOKEN": "from a variable", "id=TOKEN,env=TOKEN": "from a variable",
	} {
		secrets := map[string][]byte{}
		require.NoError(t, addSecret(secrets, flag))
		require.Equal(t, want, string(secrets["TOKEN"]), flag)
	}
	for flag, cause := range map[string]string{"src=x": "needs id", "id=x,env=UNSET": "UNSET is not set", "id=x,src=/none": "no such file", "id=x,mode=1": "none of"} {
		require.ErrorContains(t, addSecret(map[string][]byte{}, flag), cause)
	}
}

func TestPrefixes(t *testing.T) {
	find := func(prefix string) (api.SandboxInfo, error) {
		var all []api.SandboxInfo
		for _, id := range []string{"abc", "abd", "b"} {
			all = append(all, api.SandboxInfo{Sandbox: api.Sandbox{SandboxID: id, TemplateID: "base"}, State: running})
		}
		return only(all, prefix)
	}
	found, err := find("abd")
	require.NoError(t, err)
	require.Equal(t, "abd", found.SandboxID)
	_, err = find("ab")
	require.EqualError(t, err, `"ab" begins the IDs of 2 sandboxes: abc (base, running), abd (base, running)`)
	_, err = find("c")
	require.ErrorIs(t, err, errNoSandbox)
}

func TestDrives(t *testing.T) {
	var s startFlags
	require.NoError(t, s.addDrive("image=host.example:5000/data:v1"))
	require.NoError(t, s.addDrive("image=b,rw,mount=/b,size=2G,subpath=x,id=two"))
	require.Equal(t, []api.Drive{
		{DriveID: "drive1", Source: api.DriveSource{Image: "host.example:5000/data:v1"}},
		{DriveID: "two", Source: api.DriveSource{Image: "b"}, ReadOnly: new(false), MountPath: "/b", SubPath: "x", DiskSizeMB: new(int64(2048))},
	}, s.drives)
	require.ErrorContains(t, s.addDrive("image=a,mont=/b"), `"mont=/b" is none of`)
	require.ErrorContains(t, s.addDrive("mount=/b"), "needs image=")
}

func TestProbe(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("SKIPPED: the probe reads Linux's /proc, as a guest has it")
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	script := listens(uint64(listener.Addr().(*net.TCPAddr).Port))
	require.NoError(t, exec.Command("sh", "-c", script).Run())
	require.NoError(t, listener.Close())
	out, err := exec.Command("sh", "-c", script).Output()
	require.Error(t, err)
	require.Contains(t, string(out), "nothing listens on port")
}

func TestAFileOfImages(t *testing.T) {
	file := filepath.Join(t.TempDir(), "images")
	read := func(text string) ([]string, error) {
		require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
		return imagesToWarm([]string{"python"}, file)
	}
	images, err := read("\uFEFF# a set\r\n\u00a0docker://python:latest \r\n\r\nhost.test:5000/a/b:1\t# ours")
	require.NoError(t, err)
	require.Equal(t, []string{"docker.io/library/python:latest", "host.test:5000/a/b:1"}, images)
	_, err = read("one\ntwo words")
	require.ErrorContains(t, err, `images:2: "two words" is no image's name`)
}
