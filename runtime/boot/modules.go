package boot

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// drivers are what a guest needs for its root disk, network and balloon.
var drivers = []string{"virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "ext4"}

// linkModules give the daemon a link of its own, where the kernel has them.
var linkModules = []string{"veth", "sch_ingress", "cls_u32", "act_mirred"}

// maxModules keeps the two-digit names in the initramfs sorted.
const maxModules = 100

var moduleFile = regexp.MustCompile(`([^/]+)\.ko(\.xz|\.zst|\.gz)?$`)

type module struct {
	name string
	data []byte // uncompressed
}

// moduleTree resolves dependencies without modules.dep, which exists only once
// a kernel package is installed.
type moduleTree struct {
	paths   map[string]string
	present map[string]bool // built in, or taken
	ordered []module
}

// loadModules returns the drivers that are not built in, each after those it needs.
func loadModules(root, version string) ([]module, error) {
	tree, err := openModuleTree(root, version)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Concat(drivers, slices.DeleteFunc(slices.Clone(linkModules), tree.lacks)) {
		if err := tree.take(name); err != nil {
			return nil, err
		}
	}
	if len(tree.ordered) > maxModules {
		return nil, fmt.Errorf("the drivers need more than %d modules", maxModules)
	}
	return tree.ordered, nil
}

func moduleDir(root, version string) string {
	dir := filepath.Join(root, "usr/lib/modules", version)
	if _, err := os.Stat(dir); err != nil {
		return filepath.Join(root, "lib/modules", version)
	}
	return dir
}

func openModuleTree(root, version string) (*moduleTree, error) {
	dir := moduleDir(root, version)
	builtin, err := readFile(filepath.Join(dir, "modules.builtin"))
	if err != nil {
		return nil, fmt.Errorf("the modules of Linux %s are missing: %w", version, err)
	}
	t := &moduleTree{paths: map[string]string{}, present: map[string]bool{}}
	for path := range strings.FieldsSeq(string(builtin)) {
		if m := moduleFile.FindStringSubmatch(path); m != nil {
			t.present[canonical(m[1])] = true
		}
	}
	return t, fs.WalkDir(os.DirFS(dir), ".", func(path string, _ fs.DirEntry, err error) error {
		if m := moduleFile.FindStringSubmatch(path); m != nil {
			t.paths[canonical(m[1])] = filepath.Join(dir, path)
		}
		return err
	})
}

func canonical(name string) string { return strings.ReplaceAll(name, "-", "_") }

func (t *moduleTree) take(name string) error {
	if t.present[name] {
		return nil
	}
	path, ok := t.paths[name]
	if !ok {
		return fmt.Errorf("%s is neither built in nor among the modules", name)
	}
	t.present[name] = true
	data, info, err := readModule(path)
	if err != nil {
		return fmt.Errorf("module %s: %w", path, err)
	}
	for _, needed := range t.dependencies(info) {
		if err := t.take(needed); err != nil {
			return fmt.Errorf("dependency of %s: %w", name, err)
		}
	}
	t.ordered = append(t.ordered, module{name, data})
	return nil
}

// dependencies reads a .modinfo section. Soft ones count if they exist: they
// name algorithms, such as the crc32c without which ext4 does not mount.
func (t *moduleTree) dependencies(info string) []string {
	var names []string
	for entry := range strings.SplitSeq(info, "\x00") {
		if list, ok := strings.CutPrefix(entry, "depends="); ok && list != "" {
			names = append(names, strings.Split(canonical(list), ",")...)
		} else if list, ok := strings.CutPrefix(entry, "softdep=pre:"); ok {
			list, _, _ = strings.Cut(canonical(list), "post:")
			for name := range strings.FieldsSeq(list) {
				names = append(names, slices.DeleteFunc([]string{name, name + "_generic"}, t.lacks)...)
			}
		}
	}
	return names
}

func (t *moduleTree) lacks(name string) bool { return t.paths[name] == "" }

func readModule(path string) (data []byte, info string, err error) {
	if data, err = readFile(path); err != nil {
		return nil, "", err
	}
	if data, err = decompress(data); err != nil {
		return nil, "", err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return nil, "", err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return nil, "", errors.New("no .modinfo section")
	}
	raw, err := section.Data()
	return data, string(raw), err
}
