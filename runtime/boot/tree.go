package boot

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
)

// packModules returns a tar of a kernel's modules, their indexes, and BusyBox as the modprobe that
// reads those. Equal files give equal bytes.
func packModules(dir, version string, busybox []byte) ([]byte, error) {
	if _, err := os.Stat(filepath.Join(dir, "modules.dep")); err != nil {
		root, err := os.MkdirTemp("", "aenv-modules-")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(root)
		if err := os.CopyFS(moduleDir(root, version), os.DirFS(dir)); err != nil {
			return nil, err
		}
		if out, err := exec.Command("/sbin/depmod", "-b", root, version).CombinedOutput(); err != nil {
			return nil, fmt.Errorf("index the modules with depmod, of the package kmod: %w: %.300s", err, out)
		}
		dir = moduleDir(root, version)
	}
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	add := func(name string, mode int64, data []byte) error {
		err := w.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(data))})
		if err == nil {
			_, err = w.Write(data)
		}
		return err
	}
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := readFile(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		return add(name, 0o644, data)
	})
	if err == nil && busybox != nil {
		err = add("modprobe", 0o755, busybox)
	}
	if err == nil {
		err = w.Close()
	}
	return packed.Bytes(), err
}
