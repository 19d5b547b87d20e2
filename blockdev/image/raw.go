package image

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"aenv/blockdev/internal/obd"
	"aenv/repo"
)

// fromRaw imports the bytes of a disk image or a block device as they are.
func (im *importer) fromRaw(path string) (*repo.Manifest, error) {
	f, length, err := openRaw(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := checkRaw(f); err != nil {
		return nil, err
	}
	if im.opts.Size != 0 && im.opts.Size < length {
		return nil, fmt.Errorf("volume size %d is less than the image's %d bytes", im.opts.Size, length)
	}
	if err := im.w.Borrow(im.name); err != nil {
		return nil, err
	}
	layer, err := im.writeRaw(f, length)
	volume := repo.Volume{Name: repo.RootVolume, Size: max(length, im.opts.Size), Layers: []repo.Digest{layer}}
	return &repo.Manifest{Volumes: []repo.Volume{volume}, Image: &repo.Image{Source: "raw"}}, err
}

func openRaw(path string) (f *os.File, length int64, err error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && strings.Contains(path, ":"):
		return nil, 0, fmt.Errorf("%w; a source is a disk image's path, tar:FILE, oci:DIR[:TAG], docker://REF, docker-archive:FILE, oci-archive:FILE or overlaybd:FILE", err)
	case err != nil:
		return nil, 0, err
	case info.IsDir():
		return nil, 0, directoryError(path)
	case !info.Mode().IsRegular() && info.Mode().Type() != fs.ModeDevice:
		return nil, 0, errors.New("a raw image must be a regular file or a block device; tar:- reads a tar from a pipe")
	}
	if f, err = os.Open(path); err != nil {
		return nil, 0, err
	}
	if length, err = f.Seek(0, io.SeekEnd); err == nil && length == 0 {
		err = errors.New("the image is empty")
	}
	if err != nil {
		f.Close()
		return nil, 0, err
	}
	return f, length, nil
}

func directoryError(dir string) error {
	if _, err := os.Stat(filepath.Join(dir, "index.json")); err == nil {
		return fmt.Errorf("this directory is an OCI layout: import it as oci:%s", dir)
	}
	return fmt.Errorf("this is a directory: pipe `tar -C %s --xattrs -c .` into the source tar:-", dir)
}

// checkRaw refuses a file that is plainly not a raw image.
func checkRaw(f *os.File) error {
	head := make([]byte, sniffBytes)
	n, err := f.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if obd.Is(head[:n]) {
		return fmt.Errorf("this is an overlaybd layer, not a disk image: import it as overlaybd:%s", f.Name())
	}
	switch found := sniff(head[:n]); found {
	case formatUnknown:
		return nil
	case formatTar:
		return fmt.Errorf("this is a tar, not a disk image: import it as tar:%s", f.Name())
	case formatQcow2:
		return fmt.Errorf("this is a qcow2 image: convert it first with `qemu-img convert -O raw %s disk.raw`", f.Name())
	default:
		return fmt.Errorf("this file is compressed with %s: import a tar as tar:%s, or decompress a disk image first", found, f.Name())
	}
}

func (im *importer) writeRaw(f *os.File, length int64) (repo.Digest, error) {
	layer := im.w.NewLayer()
	layer.Bottom = true
	buf := make([]byte, 16*repo.MaxChunk)
	for off := int64(0); off < length; {
		var end int64
		for off, end = nextData(f, off, length); off < end; {
			data := buf[:min(int64(len(buf)), end-off)]
			if _, err := io.ReadFull(im.watch(io.NewSectionReader(f, off, int64(len(data)))), data); err != nil {
				return repo.Digest{}, fmt.Errorf("read at offset %d: %w", off, err)
			}
			if err := layer.Write(off, data); err != nil {
				return repo.Digest{}, err
			}
			off += int64(len(data))
		}
	}
	return layer.Finish()
}

// nextData returns the first range from off that may hold data. It is widened to
// whole chunks, so that the layer does not depend on where the file has holes.
func nextData(f *os.File, off, length int64) (start, end int64) {
	start, err := f.Seek(off, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return length, length
	}
	if err == nil {
		end, err = f.Seek(start, unix.SEEK_HOLE)
	}
	if err != nil || end <= start { // holes are not reported here
		return off, length
	}
	const mask = repo.MaxChunk - 1
	return start &^ mask, min((end+mask)&^mask, length)
}
