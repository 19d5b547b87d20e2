// Package boot turns a kernel and the guest daemon into the two files that a
// VMM boots: an uncompressed vmlinux and an initramfs.
//
// It keeps them in a directory of its own, from which a node starts without
// the original kernel. Calls on one directory may run concurrently, also in
// different processes, and an interrupted call leaves it usable.
package boot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Options are the inputs of Prepare.
type Options struct {
	// Kernel is an unpacked kernel package, or a single vmlinux or bzImage
	// with the virtio drivers and ext4 built in. A static BusyBox named
	// "busybox", in the package or beside the file, serves images without a shell.
	Kernel string
	// Guest is the static aenv-guest binary, which becomes /init.
	Guest string
	// Dir receives the files. It is created if need be.
	Dir string
}

// Files are ready to boot. They never change, and they exist until their
// directory is loaded with another kernel or guest.
type Files struct {
	Image         string // an uncompressed vmlinux
	Initrd        string
	KernelVersion string // as `uname -r` prints it
	ID            string // a digest of all the files, the same on every host
	// Modules is a tar of the kernel's directory of modules. It is empty for a kernel that came without.
	Modules string
}

// Prepare is Install followed by Load.
func Prepare(ctx context.Context, o Options) (Files, error) {
	if err := ctx.Err(); err != nil {
		return Files{}, err
	}
	if err := Install(o.Kernel, o.Dir); err != nil {
		return Files{}, err
	}
	if err := ctx.Err(); err != nil {
		return Files{}, err
	}
	return Load(o.Dir, o.Guest)
}

// Install copies the image of a kernel (see Options.Kernel) and its modules into dir, in
// place of any earlier kernel. It runs depmod for a package that has not been through that.
func Install(kernel, dir string) error {
	if err := install(kernel, dir); err != nil {
		return fmt.Errorf("install kernel %s: %w", kernel, err)
	}
	return nil
}

func install(kernel, path string) error {
	image, isTree, err := findImage(kernel)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	dir, err := lockDirectory(path)
	if err != nil {
		return err
	}
	defer dir.unlock()

	rec, err := installImage(dir, image)
	if err != nil {
		return err
	}
	busybox, err := readBusyBox(kernel, isTree)
	if err != nil {
		return err
	}
	var modules []module
	if rec.Tree = ""; isTree {
		if modules, err = loadModules(kernel, rec.Version); err != nil {
			return err
		}
		tree, err := packModules(moduleDir(kernel, rec.Version), rec.Version, busybox)
		if err != nil {
			return err
		}
		if rec.Tree, err = dir.put(treePrefix, tree); err != nil {
			return err
		}
	}
	if rec.Modules, err = dir.put(modulesPrefix, appendBusyBox(moduleEntries(modules), busybox)); err != nil {
		return err
	}
	return dir.writeRecord(rec)
}

// installImage extracts the image at path, unless dir already holds it.
func installImage(dir directory, path string) (record, error) {
	packed, err := readFile(path)
	if err != nil {
		return record{}, err
	}
	source := digest(packed)
	if rec, err := dir.readRecord(); err == nil && rec.Source == source && dir.has(rec.Image) {
		return rec, nil
	}
	vmlinux, version, err := extractImage(packed)
	if err != nil {
		return record{}, err
	}
	name, err := dir.put(imagePrefix, vmlinux)
	return record{Source: source, Version: version, Image: name}, err
}

// Load returns the files for the kernel installed in dir and the given guest
// binary. It writes only if one of them has changed. The error is an
// fs.ErrNotExist if no kernel is installed.
func Load(dir, guest string) (Files, error) {
	init, err := readStatic(guest)
	if err != nil {
		// Not wrapped: a missing guest must not pass for a missing kernel.
		return Files{}, errors.New("guest daemon " + guest + ": " + err.Error())
	}
	files, err := load(dir, init)
	if errors.Is(err, fs.ErrNotExist) {
		return Files{}, fmt.Errorf("no kernel is installed in %s: %w", dir, err)
	} else if err != nil {
		return Files{}, fmt.Errorf("load kernel from %s: %w", dir, err)
	}
	return files, nil
}

func load(path string, init []byte) (Files, error) {
	dir, err := lockDirectory(path)
	if err != nil {
		return Files{}, err
	}
	defer dir.unlock()

	rec, err := dir.readRecord()
	if err != nil {
		return Files{}, err
	}
	if _, err := os.Stat(dir.join(rec.Image)); err != nil {
		return Files{}, err
	}
	modules, err := dir.get(modulesPrefix, rec.Modules)
	if err != nil {
		return Files{}, err
	}
	initrd, err := dir.put(initrdPrefix, initramfs(modules, init))
	if err != nil {
		return Files{}, err
	}
	files := Files{Image: dir.join(rec.Image), Initrd: dir.join(initrd), KernelVersion: rec.Version, ID: digest([]byte(rec.Image + " " + initrd + rec.Tree))}
	if rec.Tree != "" {
		files.Modules = dir.join(rec.Tree)
	}
	return files, dir.prune(rec.Image, rec.Modules, rec.Tree, initrd)
}
