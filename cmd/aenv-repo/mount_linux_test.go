package main

import (
	"archive/tar"
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/repo"
	"aenv/repo/location"
)

// mount serves the directory "mnt" from a child. stop interrupts it, and returns its stderr.
func (u *user) mount(name string) (stop func() string) {
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		u.Skipf("mounting needs /dev/fuse: %v", err)
	}
	require.NoError(u, os.MkdirAll(u.path("mnt"), 0o755))
	cmd := u.command("mount " + name + " mnt")
	var stderr bytes.Buffer
	cmd.Stderr, cmd.Cancel = &stderr, func() error { return cmd.Process.Signal(os.Interrupt) }
	stdout, err := cmd.StdoutPipe()
	require.NoError(u, err)
	require.NoError(u, cmd.Start())
	u.Cleanup(func() { _ = cmd.Wait() })
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		u.Fatal(cmd.Wait(), stderr.String())
	}
	return func() string {
		require.NoError(u, cmd.Cancel())
		require.NoError(u, cmd.Wait(), &stderr)
		require.Empty(u, u.entries("mnt"))
		return stderr.String()
	}
}

func (u *user) entries(dir string) (names []string) {
	entries, err := os.ReadDir(u.path(dir))
	require.NoError(u, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func TestMountedImagePassesFsck(t *testing.T) {
	fsck, err := exec.LookPath("e2fsck")
	if err != nil {
		t.Skipf("this needs e2fsprogs: %v", err)
	}
	u := newUser(t)
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for i := range 200 {
		data := u.image("in", i*i)
		require.NoError(t, w.WriteHeader(&tar.Header{Name: fmt.Sprintf("d%d/f%d", i%7, i), Size: int64(len(data)), Mode: 0o644}))
		_, err := w.Write(data)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	u.write("in", archive.Bytes())
	u.ok("import tar:in base --size 32M")
	stop := u.mount("base")
	require.Equal(t, []string{"rootfs.raw"}, u.entries("mnt"))
	out, err := exec.Command(fsck, "-fn", u.path("mnt/rootfs.raw")).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.NoError(t, exec.Command("cp", "--sparse=auto", u.path("mnt/rootfs.raw"), u.path("copy")).Run())
	u.same([]byte(u.ok("export base -")), u.read("copy"))
	require.Empty(t, stop())
}

func TestMountedFileIsSparseAndReadOnly(t *testing.T) {
	u := newUser(t)
	data := u.image("in", 1<<20)
	clear(data[:8192])
	clear(data[20480:40960])
	u.write("in", data)
	stop := u.mount(u.json("import in base --size 1T").Manifest)
	f, err := os.Open(u.path("mnt/rootfs.raw"))
	require.NoError(t, err)
	defer f.Close()
	info, err := f.Stat()
	require.NoError(t, err)
	require.EqualValues(t, 1<<40, info.Size())
	require.EqualValues(t, 1<<20-8192-20480, info.Sys().(*syscall.Stat_t).Blocks*512)
	for _, c := range []struct{ from, data, hole int64 }{{0, 8192, 0}, {9000, 9000, 20480}, {20481, 40960, 20481}, {40960, 40960, 1 << 20}} {
		for whence, want := range map[int]int64{unix.SEEK_DATA: c.data, unix.SEEK_HOLE: c.hole} {
			got, err := f.Seek(c.from, whence)
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
	}
	_, err = f.Seek(1<<20, unix.SEEK_DATA)
	require.ErrorIs(t, err, unix.ENXIO)
	require.ErrorIs(t, os.WriteFile(u.path("mnt/rootfs.raw"), nil, 0o644), unix.EROFS)
	require.ErrorIs(t, os.Mkdir(u.path("mnt/new"), 0o755), unix.EROFS)

	for pack := range u.files("repo/packs") {
		stored := u.read("repo/packs/" + pack)
		stored[100] ^= 1
		u.write("repo/packs/"+pack, stored)
	}
	_, err = f.ReadAt(make([]byte, 10), 8192)
	require.ErrorIs(t, err, unix.EIO)
	require.Regexp(t, "read rootfs.raw: packs/.* is damaged", stop(), "it unmounts with a file open")
}

func TestMountOfAllNames(t *testing.T) {
	u := newUser(t)
	old := u.image("in", 5000)
	digest, err := repo.ParseDigest(u.json("import in tasks").Manifest)
	require.NoError(t, err)
	r, err := location.Open(t.Context(), u.path("repo"))
	require.NoError(t, err)
	names := []string{"tasks-2", "tasks/zz/deep", "zoo/a"}
	for i := range 70 {
		names = append(names, fmt.Sprint("tasks/", i))
	}
	for _, name := range names {
		_, err := r.SetName(t.Context(), repo.Ref{Name: name, Manifest: digest})
		require.NoError(t, err)
	}
	u.derive("tasks", "vm", "6.1")
	stop := u.mount("")
	require.Equal(t, []string{"tasks", "tasks-2", "vm", "zoo"}, u.entries("mnt"))
	require.Len(t, u.entries("mnt/tasks"), 72)
	require.Equal(t, []string{"memory.raw", "rootfs.raw"}, u.entries("mnt/vm"))
	u.same(old, u.read("mnt/tasks/zz/deep/rootfs.raw"))
	for _, absent := range []string{"task", ".hidden", "zoo/rootfs.raw", "tasks/memory.raw", "rootfs.raw"} {
		_, err := os.Stat(u.path("mnt/" + absent))
		require.ErrorIs(t, err, os.ErrNotExist, absent)
	}

	f, err := os.Open(u.path("mnt/tasks/rootfs.raw"))
	require.NoError(t, err)
	defer f.Close()
	moved := u.image("in", 7000)
	u.ok("import in tasks")
	require.Eventually(t, func() bool {
		data, _ := os.ReadFile(u.path("mnt/tasks/rootfs.raw"))
		return bytes.Equal(moved, data)
	}, time.Minute, 100*time.Millisecond)
	kept, err := io.ReadAll(f)
	require.NoError(t, err)
	u.same(old, kept)
	require.Empty(t, stop())
}

func TestMountRefusals(t *testing.T) {
	u := newUser(t)
	u.image("file", 10)
	u.fails(2, "mount", "missing DIR")
	u.fails(2, "mount a b c", "unexpected argument")
	u.fails(1, "mount absent", "no such file")
	u.fails(1, "mount file", "not a directory")
	u.fails(1, "mount .", "overlaps the repository")
	u.fails(1, "mount nothing .", `no name "nothing"`)
}

func TestMountWithoutPrivileges(t *testing.T) {
	u := newUser(t)
	data := u.image("in", 5000)
	u.ok("import in base")
	require.NoError(t, os.Mkdir(u.path("mnt"), 0o755))
	if os.Getuid() == 0 {
		const nobody = 65534
		binary, err := os.ReadFile(u.binary)
		require.NoError(t, err)
		u.binary, u.credential = u.path("aenv-repo"), &syscall.Credential{Uid: nobody, Gid: nobody}
		require.NoError(t, os.WriteFile(u.binary, binary, 0o755))
		require.NoError(t, os.Chown(u.path("mnt"), nobody, nobody))
		require.NoError(t, os.Chmod(filepath.Dir(u.dir), 0o755))
		require.NoError(t, os.Chmod(u.dir, 0o755))
	}
	if info, err := os.Stat("/dev/fuse"); err != nil || info.Mode()&0o006 != 0o006 {
		_, stderr, code := u.run(u.command("mount base mnt"))
		require.Equal(t, 1, code)
		require.Contains(t, stderr, "needs access to /dev/fuse")
		t.Skip("/dev/fuse is not open to ordinary users here, so only the refusal was tested")
	}
	stop := u.mount("base")
	cat := exec.Command("cat", u.path("mnt/rootfs.raw"))
	cat.SysProcAttr = &syscall.SysProcAttr{Credential: u.credential}
	got, err := cat.Output()
	require.NoError(t, err)
	u.same(data, got)
	require.Empty(t, stop())
}
