package boot

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// Offsets in the setup header of the x86 boot protocol.
const (
	setupSectorsAt  = 0x1f1
	headerMagicAt   = 0x202
	protocolAt      = 0x206
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
	headerEnd       = 0x250
)

var banner = regexp.MustCompile(`Linux version ([0-9][0-9A-Za-z.+~_-]{0,63}) `)

// findImage returns the kernel image at path, which is the image or a tree.
func findImage(path string) (image string, isTree bool, err error) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return path, false, err
	}
	for _, pattern := range []string{"boot/vmlinu[xz]-*", "usr/lib/modules/*/vmlinuz", "lib/modules/*/vmlinuz"} {
		found, err := fs.Glob(os.DirFS(path), pattern)
		switch {
		case err != nil:
			return "", true, err
		case len(found) == 1:
			return filepath.Join(path, found[0]), true, nil
		case len(found) > 1:
			return "", true, fmt.Errorf("more than one kernel: %s", strings.Join(found, ", "))
		}
	}
	return "", true, errors.New("no boot/vmlinuz-VERSION: not an unpacked kernel package")
}

// extractImage returns the vmlinux in a vmlinux or bzImage, and its release.
func extractImage(data []byte) (vmlinux []byte, version string, err error) {
	if !bytes.HasPrefix(data, elfMagic) {
		if data, err = unpackBzImage(data); err != nil {
			return nil, "", err
		}
	}
	if _, err := elf.NewFile(bytes.NewReader(data)); err != nil {
		return nil, "", fmt.Errorf("damaged vmlinux: %w", err)
	}
	match := banner.FindSubmatch(data)
	if match == nil {
		return nil, "", errors.New("an ELF file, but no Linux kernel")
	}
	return data, string(match[1]), nil
}

func unpackBzImage(data []byte) ([]byte, error) {
	le := binary.LittleEndian
	if len(data) < headerEnd || string(data[headerMagicAt:][:4]) != "HdrS" || le.Uint16(data[protocolAt:]) < 0x208 {
		return nil, errors.New("neither a vmlinux nor a bzImage")
	}
	sectors := int64(data[setupSectorsAt])
	if sectors == 0 {
		sectors = 4
	}
	start := (sectors+1)*512 + int64(le.Uint32(data[payloadOffsetAt:]))
	end := start + int64(le.Uint32(data[payloadLengthAt:]))
	if end > int64(len(data)) || end-start < 4 {
		return nil, errors.New("truncated bzImage")
	}
	// The payload ends in its plain size, which only gzip counts as its own.
	payload, size := data[start:end], le.Uint32(data[end-4:])
	if !bytes.HasPrefix(payload, gzipMagic) {
		payload = payload[:len(payload)-4]
	}
	vmlinux, err := decompress(payload)
	if err != nil {
		return nil, fmt.Errorf("bzImage payload: %w", err)
	}
	if len(vmlinux) != int(size) {
		return nil, fmt.Errorf("bzImage payload: %d bytes instead of %d", len(vmlinux), size)
	}
	return vmlinux, nil
}
