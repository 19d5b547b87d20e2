package boot

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

	"github.com/google/renameio/v2"
)

// A directory holds files named PREFIX + SHA-256, and a record that says which
// of them make up the installed kernel. The record is written last.
const (
	imagePrefix   = "vmlinux-"
	modulesPrefix = "modules-"
	treePrefix    = "tree-"
	initrdPrefix  = "initrd-"
	recordName    = "kernel.json"
)

// ownName also matches what a write that was cut short has left.
var ownName = regexp.MustCompile(`^\.?(` + imagePrefix + "|" + modulesPrefix + "|" + treePrefix + "|" + initrdPrefix + `)[0-9a-f]{64}\d*$|^\.` + recordName + `\d+$`)

type record struct {
	Source  string `json:"source"` // digest of the image as it was given
	Version string `json:"version"`
	Image   string `json:"image"`
	Modules string `json:"modules"`        // initramfs entries
	Tree    string `json:"tree,omitempty"` // a tar of all modules
}

// directory is locked against all other users until unlock.
type directory struct{ file *os.File }

func lockDirectory(path string) (directory, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return directory{}, err
	}
	file, err := os.Open(path)
	if err != nil {
		return directory{}, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX); err != nil {
		file.Close()
		return directory{}, fmt.Errorf("lock %s: %w", path, err)
	}
	return directory{file}, nil
}

func (d directory) unlock() { d.file.Close() }

func (d directory) join(name string) string { return filepath.Join(d.file.Name(), name) }

func (d directory) has(name string) bool {
	_, err := os.Stat(d.join(name))
	return err == nil
}

func digest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

// put stores data and returns its name.
func (d directory) put(prefix string, data []byte) (string, error) {
	name := prefix + digest(data)
	return name, d.write(name, data)
}

// get returns what put has stored.
func (d directory) get(prefix, name string) ([]byte, error) {
	data, err := readFile(d.join(name))
	if err == nil && name != prefix+digest(data) {
		return nil, fmt.Errorf("%s is damaged; install the kernel again", name)
	}
	return data, err
}

// write atomically and durably replaces a file, unless it already holds data.
func (d directory) write(name string, data []byte) error {
	if holds(d.join(name), data) {
		return nil
	}
	// The user of any VMM may read it.
	if err := renameio.WriteFile(d.join(name), data, 0o644, renameio.WithStaticPermissions(0o644), renameio.WithTempDir(d.join("."))); err != nil {
		return err
	}
	return d.file.Sync()
}

// holds compares without a second copy in memory.
func holds(path string, data []byte) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	found := sha256.New()
	_, err = io.Copy(found, file)
	return err == nil && [sha256.Size]byte(found.Sum(nil)) == sha256.Sum256(data)
}

func (d directory) readRecord() (record, error) {
	var rec record
	data, err := readFile(d.join(recordName))
	if err != nil {
		return rec, err
	}
	if json.Unmarshal(data, &rec) != nil || !ownName.MatchString(rec.Image) || !ownName.MatchString(rec.Modules) {
		return record{}, fmt.Errorf("%s is damaged; install the kernel again", recordName)
	}
	return rec, nil
}

func (d directory) writeRecord(rec record) error {
	data, err := json.MarshalIndent(rec, "", "  ")
	if err != nil {
		return err
	}
	return d.write(recordName, append(data, '\n'))
}

// prune removes this package's files other than those named.
func (d directory) prune(keep ...string) error {
	names, err := d.file.Readdirnames(0)
	for _, name := range names {
		if ownName.MatchString(name) && !slices.Contains(keep, name) {
			err = errors.Join(err, os.Remove(d.join(name)))
		}
	}
	return err
}
