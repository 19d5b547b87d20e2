package image

import (
	"errors"
	"io"
	"os"

	"aenv/blockdev/image/internal/tree"
	"aenv/repo"
)

// fromTar imports a root file system as an image of one layer.
func (im *importer) fromTar(file string) (*repo.Manifest, error) {
	f, err := openTar(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var size int64
	if info, err := os.Stat(file); err == nil {
		size = info.Size()
	}
	t, err := im.newTree(size)
	if err != nil {
		return nil, err
	}
	plain, err := decompress(im.watch(f))
	if err != nil {
		return nil, err
	}
	defer plain.Close()
	entries, err := tree.ReadTar(im.ctx, plain, tree.Marked, im.w, &t.Budget)
	if err != nil {
		return nil, err
	}
	if err := t.Apply(entries); err != nil {
		return nil, err
	}
	return im.build(t, &repo.Image{Source: "tar"})
}

func openTar(file string) (io.ReadCloser, error) {
	switch file {
	case "":
		return nil, errors.New("no file is named: use tar:FILE, or tar:- for standard input")
	case "-":
		return io.NopCloser(os.Stdin), nil
	}
	if info, err := os.Stat(file); err == nil && info.IsDir() {
		return nil, directoryError(file)
	}
	return os.Open(file)
}
