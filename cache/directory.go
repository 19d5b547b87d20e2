package cache

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

const (
	markerName = "aenv-cache"  // says that the directory is ours to clean
	sealName   = "sealed"      // the fingerprint that the last Close left
	indexName  = "chunk-index" // Badger's directory
)

var errLost = errors.New("the directory or its index was lost, and will be set up again")

// directory is the place of a cache, locked against other processes.
type directory struct {
	path string
	lock *os.File
}

func (d *directory) join(names ...string) string {
	return filepath.Join(d.path, filepath.Join(names...))
}

// claim locks and marks the directory, making it if need be.
func (d *directory) claim() error {
	if !d.held() {
		d.release()
		if err := d.acquire(); err != nil {
			d.release()
			return err
		}
	}
	return os.WriteFile(d.join(markerName), nil, 0o600)
}

func (d *directory) acquire() (err error) {
	if err := os.MkdirAll(d.path, 0o700); err != nil {
		return err
	}
	if d.lock, err = os.Open(d.path); err != nil {
		return err
	}
	if err := syscall.Flock(int(d.lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); errors.Is(err, syscall.EWOULDBLOCK) {
		return errors.New("in use by another cache; give each process its own directory")
	} else if err != nil {
		return fmt.Errorf("lock: %w", err)
	}
	if d.has(markerName) {
		return nil
	}
	names, err := d.lock.Readdirnames(2)
	for _, name := range names {
		if name != "lost+found" {
			return fmt.Errorf("not a cache directory, and holds %q; empty it or choose another", name)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// held reports whether the path still leads to the directory that is locked.
func (d *directory) held() bool {
	if d.lock == nil {
		return false
	}
	locked, err1 := d.lock.Stat()
	named, err2 := os.Stat(d.path)
	return err1 == nil && err2 == nil && os.SameFile(locked, named)
}

func (d *directory) has(names ...string) bool {
	_, err := os.Lstat(d.join(names...))
	return err == nil
}

func (d *directory) intact() bool {
	return d.held() && d.has(markerName) && d.has(indexName, "MANIFEST")
}

func (d *directory) release() {
	if d.lock != nil {
		d.lock.Close()
		d.lock = nil
	}
}

// space returns the bytes free for an ordinary user, and the disk's size. It
// returns zeros if it cannot tell.
func (d *directory) space() (free, total int64) {
	var fs syscall.Statfs_t
	if syscall.Fstatfs(int(d.lock.Fd()), &fs) != nil {
		return 0, 0
	}
	block := uint64(fs.Bsize)
	return int64(fs.Bavail * block), int64(fs.Blocks * block)
}

// seal records the state of a closed index and its segments.
func (d *directory) seal() error {
	sum, err := d.fingerprint()
	if err != nil {
		return err
	}
	return os.WriteFile(d.join(sealName), []byte(sum), 0o600)
}

// unseal reports whether all is as seal left it. Badger can panic on a damaged
// table, so it is given no index that fails this test.
func (d *directory) unseal() bool {
	want, err := os.ReadFile(d.join(sealName))
	if err != nil || os.Remove(d.join(sealName)) != nil {
		return false
	}
	sum, err := d.fingerprint()
	return err == nil && sum == string(want)
}

// fingerprint covers the contents of the index, and the sizes of the segments.
func (d *directory) fingerprint() (string, error) {
	sum := crc32.New(castagnoli)
	entries, err := os.ReadDir(d.path)
	if err != nil {
		return "", err
	}
	for _, e := range entries {
		if _, ok := segmentID(e.Name()); ok {
			info, err := e.Info()
			if err != nil {
				return "", err
			}
			fmt.Fprintln(sum, e.Name(), info.Size())
		}
	}
	if entries, err = os.ReadDir(d.join(indexName)); err != nil {
		return "", err
	}
	for _, e := range entries {
		fmt.Fprintln(sum, e.Name())
		if err := copyFile(sum, d.join(indexName, e.Name())); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("1 %08x\n", sum.Sum32()), nil
}

func copyFile(w io.Writer, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.Copy(w, f)
	return err
}
