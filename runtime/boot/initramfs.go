package boot

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"slices"
	"syscall"
)

// entry is a member of a cpio archive in the kernel's "newc" format:
//
//	"070701" | 13 fields of 8 hex digits | name, NUL | pad to 4 | data | pad to 4
//
// Owners, times and inode numbers are zero, so equal input gives equal bytes.
type entry struct {
	name         string
	mode         int
	major, minor int // of a device node
	data         []byte
}

func appendEntries(archive []byte, entries ...entry) []byte {
	for _, e := range entries {
		const inode, uid, gid, links, mtime, fsMajor, fsMinor, checksum = 0, 0, 0, 1, 0, 0, 0, 0
		archive = append(archive, "070701"...)
		for _, field := range []int{
			inode, e.mode, uid, gid, links, mtime, len(e.data),
			fsMajor, fsMinor, e.major, e.minor, len(e.name) + 1, checksum,
		} {
			archive = fmt.Appendf(archive, "%08X", field)
		}
		archive = pad(append(archive, e.name+"\x00"...))
		archive = pad(append(archive, e.data...))
	}
	return archive
}

func pad(archive []byte) []byte { return append(archive, make([]byte, -len(archive)&3)...) }

// moduleEntries starts an archive with /modules, whose names sort in load order.
func moduleEntries(modules []module) []byte {
	archive := appendEntries(nil, entry{name: "modules", mode: syscall.S_IFDIR | 0o755})
	for i, m := range modules {
		name := fmt.Sprintf("modules/%02d-%s.ko", i, m.name)
		archive = appendEntries(archive, entry{name: name, mode: syscall.S_IFREG | 0o644, data: m.data})
	}
	return archive
}

// initramfs completes an archive that moduleEntries has started.
func initramfs(modules, init []byte) []byte {
	const headers = 1 << 10
	return appendEntries(slices.Grow(slices.Clip(modules), len(init)+headers),
		entry{name: "dev", mode: syscall.S_IFDIR | 0o755},
		entry{name: "dev/console", mode: syscall.S_IFCHR | 0o600, major: 5, minor: 1},
		entry{name: "init", mode: syscall.S_IFREG | 0o755, data: init},
		entry{name: "TRAILER!!!"},
	)
}

// readStatic reads a program that can run in an initramfs without libraries.
func readStatic(path string) ([]byte, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return nil, fmt.Errorf("not a Linux program: %w", err)
	}
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, errors.New("dynamically linked, but a guest needs a static program (for Go, CGO_ENABLED=0)")
	}
	return data, nil
}
