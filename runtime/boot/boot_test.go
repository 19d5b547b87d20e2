package boot_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime/boot"
)

func TestBzImage(t *testing.T) {
	for compressor := range compressors {
		t.Run(compressor, func(t *testing.T) {
			o := options(t)
			plain := read(t, o.Kernel)
			image := bzImage(t, compressor, plain)
			write(t, o.Kernel, image)
			files := prepare(t, o)
			require.Equal(t, plain, read(t, files.Image))
			require.Equal(t, release, files.KernelVersion)
			require.Equal(t, []string{"modules", "dev", "dev/console", "init"}, list(t, files))

			write(t, o.Kernel, image[:len(image)-20])
			require.ErrorContains(t, boot.Install(o.Kernel, o.Dir), "truncated bzImage")
			image[len(image)-len("decompressor")-4] ^= 1
			write(t, o.Kernel, image)
			require.ErrorContains(t, boot.Install(o.Kernel, o.Dir), "bzImage payload")
		})
	}
}

func TestModulesComeInLoadOrder(t *testing.T) {
	for _, lib := range []string{"lib", "usr/lib"} {
		o := options(t)
		o.Kernel, _ = tree(t, lib)
		files := prepare(t, o)
		require.Equal(t, []string{
			"modules", "modules/00-virtio_mmio.ko", "modules/01-virtio_blk.ko", "modules/02-failover.ko",
			"modules/03-net_failover.ko", "modules/04-virtio_net.ko", "modules/05-crc32c_generic.ko",
			"modules/06-ext4.ko", "dev", "dev/console", "init",
		}, list(t, files))
		require.Equal(t, object(t, ".modinfo", "license=GPL\x00depends=\x00"), member(t, files, "modules/02-failover.ko"))
		require.Equal(t, read(t, o.Guest), member(t, files, "init"))
		long := string(pipe(t, "cpio -tvn", read(t, files.Initrd)))
		require.Regexp(t, `crw------- +1 +0 +0 +5, +1 .* dev/console\n-rwxr-xr-x .* init\n`, long)
	}
}

func TestBusyBoxComesWithTheKernel(t *testing.T) {
	o := options(t)
	root, _ := tree(t, "lib")
	for kernel, dir := range map[string]string{o.Kernel: filepath.Dir(o.Kernel), root: root} {
		o.Kernel = kernel
		program := object(t, ".text", dir)
		write(t, dir+"/busybox", program)
		require.Equal(t, program, member(t, prepare(t, o), "standins/busybox"))
		write(t, dir+"/busybox", read(t, "/bin/bash"))
		require.ErrorContains(t, boot.Install(o.Kernel, o.Dir), "busybox: dynamically linked")
	}
}

func TestFailedInstallKeepsTheEarlierKernel(t *testing.T) {
	for file, want := range map[string]string{
		"kernel/virtio_blk.ko.gz": "virtio_blk is neither built in nor among the modules",
		"kernel/failover.ko.zst":  "dependency of net_failover: failover is neither",
		"modules.builtin":         "the modules of Linux " + release + " are missing",
	} {
		o := options(t)
		write(t, o.Kernel, vmlinux(t, "5.0"))
		before := prepare(t, o)
		root, modules := tree(t, "lib")
		require.NoError(t, os.Remove(filepath.Join(modules, file)))
		require.ErrorContains(t, boot.Install(root, o.Dir), want)
		after, err := boot.Load(o.Dir, o.Guest)
		require.NoError(t, err)
		require.Equal(t, before, after)
	}
}

func TestIDFollowsContent(t *testing.T) {
	o := options(t)
	first := prepare(t, o)
	require.Equal(t, first.ID, prepare(t, options(t)).ID)
	write(t, o.Dir+"/vmlinux-mine", nil)

	write(t, o.Guest, object(t, ".text", "newer"))
	second := prepare(t, o)
	write(t, o.Kernel, vmlinux(t, "6.2"))
	third := prepare(t, o)
	require.Len(t, map[string]bool{first.ID: true, second.ID: true, third.ID: true}, 3)
	require.NoFileExists(t, first.Image)
	require.NoFileExists(t, first.Initrd)
	require.FileExists(t, o.Dir+"/vmlinux-mine")
}

func TestLoadNeedsOnlyTheDirectory(t *testing.T) {
	o := options(t)
	o.Kernel, _ = tree(t, "lib")
	first := prepare(t, o)
	require.NoError(t, os.RemoveAll(o.Kernel))

	written, err := os.Stat(first.Initrd)
	require.NoError(t, err)
	again, err := boot.Load(o.Dir, o.Guest)
	require.NoError(t, err)
	require.Equal(t, first, again)
	kept, err := os.Stat(again.Initrd)
	require.NoError(t, err)
	require.True(t, os.SameFile(written, kept))

	names := list(t, first)
	newer, err := boot.Load(o.Dir, write(t, o.Guest, object(t, ".text", "newer")))
	require.NoError(t, err)
	require.Equal(t, read(t, o.Guest), member(t, newer, "init"))
	require.Equal(t, names, list(t, newer))
}

func TestInstallRepairsDamage(t *testing.T) {
	for _, pattern := range []string{"modules-*", "kernel.json"} {
		o := options(t)
		want := prepare(t, o)
		paths, err := filepath.Glob(filepath.Join(o.Dir, pattern))
		require.NoError(t, err)
		write(t, paths[0], []byte("{}"))
		_, err = boot.Load(o.Dir, o.Guest)
		require.ErrorContains(t, err, "is damaged")
		require.Equal(t, want, prepare(t, o))
	}
}

func TestConcurrentCalls(t *testing.T) {
	o := options(t)
	files, errs := make([]boot.Files, 8), make([]error, 8)
	var wg sync.WaitGroup
	for i := range files {
		wg.Go(func() { files[i], errs[i] = boot.Prepare(t.Context(), o) })
	}
	wg.Wait()
	require.Equal(t, make([]error, 8), errs)
	require.Len(t, slices.Compact(files), 1)
	require.Equal(t, read(t, o.Kernel), read(t, files[0].Image))
}

func TestBadInput(t *testing.T) {
	o := options(t)
	_, err := boot.Load(o.Dir, o.Guest)
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.ErrorContains(t, err, "no kernel is installed")

	two, _ := tree(t, "lib")
	write(t, two+"/boot/vmlinuz-5.0", nil)
	text := write(t, t.TempDir()+"/text", []byte(strings.Repeat("text", 999)))
	for kernel, want := range map[string]string{
		text:        "neither a vmlinux nor a bzImage",
		o.Guest:     "no Linux kernel",
		t.TempDir(): "not an unpacked kernel package",
		two:         "more than one kernel",
		os.DevNull:  "not a regular file",
	} {
		require.ErrorContains(t, boot.Install(kernel, o.Dir), want)
	}
	for guest, want := range map[string]string{
		text:          "not a Linux program",
		"/bin/bash":   "dynamically linked",
		text + ".not": "no such file",
	} {
		_, err := boot.Load(o.Dir, guest)
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, fs.ErrNotExist)
	}
}

func TestDistributionKernel(t *testing.T) {
	assets := os.Getenv("AENV_TEST_ASSETS")
	if assets == "" {
		t.Skip("AENV_TEST_ASSETS is not set; `make test` sets it")
	}
	o := options(t)
	o.Kernel = filepath.Join(assets, "kernel")
	files := prepare(t, o)
	require.FileExists(t, filepath.Join(o.Kernel, "boot", "vmlinuz-"+files.KernelVersion))
	for _, name := range list(t, files) {
		if strings.HasSuffix(name, ".ko") {
			require.Contains(t, string(member(t, files, name)), "vermagic="+files.KernelVersion+" ")
		}
	}
	t.Log(list(t, files))
}
