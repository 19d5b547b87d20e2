package boot_test

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime/boot"
)

const release = "6.1.0-test"

// compressors are the commands of the kernel's own build.
var compressors = map[string]string{
	"gzip": "gzip -n -9",
	"lz4":  "lz4 -l -9",
	"xz":   "xz --check=crc32 --x86 --lzma2=dict=32MiB",
	"zstd": "zstd -3 --long=27",
}

// pipe runs a command on input, or skips the test if it is not installed.
func pipe(t *testing.T, command string, input []byte) []byte {
	t.Helper()
	args := strings.Fields(command)
	if _, err := exec.LookPath(args[0]); err != nil {
		t.Skipf("%s is not installed; `make test` installs it", args[0])
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin = bytes.NewReader(input)
	out, err := cmd.Output()
	require.NoError(t, err, command)
	return out
}

// object returns an ELF file with one section.
func object(t *testing.T, section, content string) []byte {
	names := "\x00.shstrtab\x00" + section + "\x00"
	const dataAt = 4 * 64
	header := elf.Header64{Version: 1, Ehsize: 64, Shoff: 64, Shentsize: 64, Shnum: 3, Shstrndx: 1}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	var file bytes.Buffer
	require.NoError(t, binary.Write(&file, binary.LittleEndian, header))
	require.NoError(t, binary.Write(&file, binary.LittleEndian, []elf.Section64{
		{},
		{Name: 1, Type: uint32(elf.SHT_STRTAB), Off: dataAt, Size: uint64(len(names))},
		{Name: 11, Type: uint32(elf.SHT_PROGBITS), Off: dataAt + uint64(len(names)), Size: uint64(len(content))},
	}))
	return append(file.Bytes(), names+content...)
}

// vmlinux holds x86 calls, which xz's filter rewrites.
func vmlinux(t *testing.T, release string) []byte {
	return object(t, ".text", "Linux version %s \x00Linux version "+release+" (gcc)"+strings.Repeat("\xe8\x10\x00\x00\x00", 999))
}

func bzImage(t *testing.T, compressor string, plain []byte) []byte {
	payload := pipe(t, compressors[compressor], plain)
	if compressor != "gzip" {
		payload = binary.LittleEndian.AppendUint32(payload, uint32(len(plain)))
	}
	head := make([]byte, 3*512+40)
	head[0x1f1] = 2
	copy(head[0x202:], "HdrS\x0f\x02")
	binary.LittleEndian.PutUint32(head[0x248:], 40)
	binary.LittleEndian.PutUint32(head[0x24c:], uint32(len(payload)))
	return slices.Concat(head, payload, []byte("decompressor"))
}

func write(t *testing.T, path string, data []byte) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, data, 0o644))
	return path
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

// options returns a single-file kernel, a guest and a new directory.
func options(t *testing.T) boot.Options {
	dir := t.TempDir()
	return boot.Options{
		Kernel: write(t, dir+"/vmlinux", vmlinux(t, release)),
		Guest:  write(t, dir+"/guest", object(t, ".text", "guest")),
		Dir:    dir + "/boot",
	}
}

// tree returns a kernel package and its module directory, which is under lib.
func tree(t *testing.T, lib string) (root, modules string) {
	root = filepath.Join(t.TempDir(), "k[1]")
	modules = filepath.Join(root, lib, "modules", release)
	write(t, root+"/boot/vmlinuz-"+release, bzImage(t, "gzip", vmlinux(t, release)))
	write(t, modules+"/modules.builtin", []byte("kernel/virtio_balloon.ko\nkernel/virtio-ring.ko\n"))
	for file, info := range map[string]string{
		"virtio_mmio.ko":     "depends=virtio_ring",
		"virtio_blk.ko.gz":   "depends=",
		"virtio_net.ko.xz":   "depends=net-failover,failover",
		"net-failover.ko":    "depends=failover",
		"failover.ko.zst":    "depends=",
		"ext4.ko":            "softdep=pre: crc32c absent post: unrelated\x00depends=",
		"crc32c_generic.ko":  "depends=",
		"other/unrelated.ko": "depends=",
	} {
		data := object(t, ".modinfo", "license=GPL\x00"+info+"\x00")
		if command, ok := map[string]string{".gz": "gzip", ".xz": "xz", ".zst": "zstd"}[filepath.Ext(file)]; ok {
			data = pipe(t, command, data)
		}
		write(t, modules+"/kernel/"+file, data)
	}
	return root, modules
}

func prepare(t *testing.T, o boot.Options) boot.Files {
	t.Helper()
	files, err := boot.Prepare(t.Context(), o)
	require.NoError(t, err)
	return files
}

// list and member read an initramfs with GNU cpio.
func list(t *testing.T, files boot.Files) []string {
	return strings.Fields(string(pipe(t, "cpio -t", read(t, files.Initrd))))
}

func member(t *testing.T, files boot.Files, name string) []byte {
	return pipe(t, "cpio -i --to-stdout "+name, read(t, files.Initrd))
}
