// Package volumefs shows a repository's volumes as read-only files, through FUSE.
package volumefs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"aenv/repo"
)

// nameTimeout is how long the kernel may go on showing a name's old value.
const nameTimeout = time.Second

// Options say what to show.
type Options struct {
	// Only is the one snapshot to show. If nil, each name is a directory.
	Only *repo.Ref
	// Remote opens the layers that stay in a registry.
	Remote repo.RemoteOpener
	// Failed is told the cause of each I/O error that a reader gets.
	Failed func(error)
}

// Mount is a mounted file system.
type Mount struct {
	server *fuse.Server
	dir    string
}

// fileSystem is what all nodes share. They work under its context rather than the
// request's, which any signal to the reader would cancel.
type fileSystem struct {
	ctx    context.Context
	repo   *repo.Repo
	reader *repo.Reader
	failed func(error)
}

// Open mounts on dir, directly if the process may and else through fusermount3.
// The process must not use the mount itself, and must call Wait.
func Open(ctx context.Context, r *repo.Repo, dir string, o Options) (*Mount, error) {
	dir, err := mountPoint(dir, r)
	if err != nil {
		return nil, err
	}
	fsys := &fileSystem{ctx: ctx, repo: r, reader: r.NewReader(newChunkCache(r)).WithRemote(o.Remote), failed: o.Failed}
	server, err := fs.Mount(dir, &directory{fsys: fsys, only: o.Only}, &fs.Options{
		EntryTimeout: new(nameTimeout), AttrTimeout: new(nameTimeout),
		UID: uint32(os.Getuid()), GID: uint32(os.Getgid()),
		MountOptions: fuse.MountOptions{
			FsName: "aenv-repo", Name: "aenv", Options: []string{"ro"}, DirectMount: true,
			MaxWrite: 1 << 20, DisableXAttrs: true, DisableReadDirPlus: true, Logger: log.New(io.Discard, "", 0),
		},
	})
	if err != nil {
		return nil, fmt.Errorf("mount %s: %s; this needs %s", dir, strings.TrimSpace(err.Error()), needs)
	}
	return &Mount{server: server, dir: dir}, nil
}

// mountPoint returns the real path of dir, which must not hide the repository.
func mountPoint(dir string, r *repo.Repo) (string, error) {
	dir, err := filepath.Abs(dir)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if errors.Is(err, syscall.ENOTCONN) {
		return "", fmt.Errorf("%w; remove the dead mount with 'fusermount3 -u'", err)
	} else if err != nil {
		return "", err
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return "", fmt.Errorf("%s is not a directory", dir)
	}
	if own, err := filepath.EvalSymlinks(r.String()); err == nil && (within(own, dir) || within(dir, own)) {
		return "", fmt.Errorf("%s overlaps the repository; mount on another directory", dir)
	}
	return dir, nil
}

func within(path, dir string) bool {
	relative, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(relative)
}

// Wait serves until someone unmounts, or until ctx ends. Then it unmounts, even if
// files are open.
func (m *Mount) Wait(ctx context.Context) error {
	unmounted := make(chan struct{})
	go func() {
		m.server.Wait()
		close(unmounted)
	}()
	select {
	case <-unmounted:
		return nil
	case <-ctx.Done():
		return detach(m.dir)
	}
}

// errno reports an error other than absence, and returns what the reader gets.
func (f *fileSystem) errno(err error) syscall.Errno {
	switch {
	case err == nil:
		return 0
	case errors.Is(err, repo.ErrNotFound):
		return syscall.ENOENT
	case f.ctx.Err() == nil:
		f.failed(err)
	}
	return syscall.EIO
}
