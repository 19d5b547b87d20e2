package blockd

import (
	"context"
	"errors"
	"os"
	"syscall"
)

// ServePlain serves a plain file the way that disks are served, as a baseline for
// benchmarks. The result cannot be written, and lasts as long as the run.
func (c *Client) ServePlain(ctx context.Context, run, path string) (string, error) {
	return call[string](ctx, c, "serve-plain", request{Run: run, Path: path})
}

func (s *server) servePlain(name, path string) (string, error) {
	r, err := s.lockRun(name)
	if err != nil {
		return "", err
	}
	defer r.mu.Unlock()
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	d := new(disk)
	info, err := file.Stat()
	if err == nil {
		err = s.frontend.serve(d, name+".plain", plainFile{file, info.Size()}, false)
	}
	if err != nil {
		return "", errors.Join(err, file.Close())
	}
	r.served = append(r.served, d)
	context.AfterFunc(r.ctx, func() { file.Close() })
	return d.served.Path(), nil
}

type plainFile struct {
	file *os.File
	size int64
}

func (f plainFile) Size() int64 { return f.size }

func (f plainFile) ReadAt(_ context.Context, p []byte, off int64) error {
	_, err := f.file.ReadAt(p, off)
	return err
}

func (plainFile) WriteAt(context.Context, []byte, int64) error { return syscall.EROFS }
