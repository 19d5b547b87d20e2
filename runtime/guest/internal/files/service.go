// Package files serves the Filesystem API and /files. Every call runs with the
// daemon's rights; its user decides only the home directory and the owner of
// what is created.
package files

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"connectrpc.com/connect"

	"aenv/runtime/guest/internal/account"
	pb "aenv/runtime/guest/internal/api/filesystempb"
	"aenv/runtime/guest/internal/caller"
)

// maxEntries bounds a listing, which is built in the guest's memory.
const maxEntries = 100_000

// Service implements the Filesystem API. Its zero value is ready.
type Service struct {
	watchers sync.Map // ID to *watcher
}

// Stat describes a path.
func (*Service) Stat(ctx context.Context, req *pb.PathRequest) (*pb.EntryReply, error) {
	c, err := caller.Identify(ctx)
	if err != nil {
		return nil, err
	}
	return reply(c, c.Resolve(req.GetPath()))
}

func reply(c *caller.Caller, path string) (*pb.EntryReply, error) {
	entry, err := describe(c.Accounts, path)
	if err != nil {
		return nil, classify(missing(err))
	}
	return &pb.EntryReply{Entry: entry}, nil
}

// MakeDir creates a directory that does not exist yet, and its parents.
func (*Service) MakeDir(ctx context.Context, req *pb.PathRequest) (*pb.EntryReply, error) {
	c, err := caller.Identify(ctx)
	if err != nil {
		return nil, err
	}
	path := c.Resolve(req.GetPath())
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, connect.NewError(connect.CodeAlreadyExists, fmt.Errorf("directory %s already exists", path))
	}
	if err := c.MkdirAll(path); err != nil {
		return nil, classify(err)
	}
	return reply(c, path)
}

// Move renames within a file system, and creates the destination's parents.
func (*Service) Move(ctx context.Context, req *pb.MoveRequest) (*pb.EntryReply, error) {
	c, err := caller.Identify(ctx)
	if err != nil {
		return nil, err
	}
	from, to := c.Resolve(req.GetSource()), c.Resolve(req.GetDestination())
	if _, err := os.Lstat(from); err != nil {
		return nil, classify(missing(err))
	}
	if err := c.MkdirAll(filepath.Dir(to)); err != nil {
		return nil, classify(err)
	}
	if err := os.Rename(from, to); err != nil {
		return nil, classify(err)
	}
	return reply(c, to)
}

// Remove deletes a path and all below it. A missing one is no error.
func (*Service) Remove(ctx context.Context, req *pb.PathRequest) (*pb.Nothing, error) {
	c, err := caller.Identify(ctx)
	if err != nil {
		return nil, err
	}
	if err := os.RemoveAll(c.Resolve(req.GetPath())); err != nil && !errors.Is(err, syscall.ENOTDIR) {
		return nil, classify(err)
	}
	return &pb.Nothing{}, nil
}

// ListDir lists a directory in lexical order, each directory before its
// contents. It follows a link only if that is the path itself.
func (*Service) ListDir(ctx context.Context, req *pb.ListRequest) (*pb.Listing, error) {
	c, err := caller.Identify(ctx)
	if err != nil {
		return nil, err
	}
	dir := c.Resolve(req.GetPath())
	if err := requireDir(dir); err != nil {
		return nil, err
	}
	var listing pb.Listing
	if err := list(ctx, &listing, c.Accounts, dir, max(req.GetDepth(), 1)); err != nil {
		return nil, classify(err)
	}
	return &listing, nil
}

func list(ctx context.Context, into *pb.Listing, accounts *account.Database, dir string, depth uint32) error {
	children, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, child := range children {
		if len(into.Entries) == maxEntries {
			return invalid("the listing exceeds %d entries; lower its depth", maxEntries)
		}
		if err := ctx.Err(); err != nil {
			return connect.NewError(connect.CodeDeadlineExceeded, err)
		}
		path := filepath.Join(dir, child.Name())
		entry, err := describe(accounts, path)
		if err == nil {
			into.Entries = append(into.Entries, entry)
			if child.IsDir() && depth > 1 {
				err = list(ctx, into, accounts, path, depth-1)
			}
		}
		if err != nil && !vanished(err) {
			return err
		}
	}
	return nil
}

// vanished tells whether err comes of a path that changed during a walk.
func vanished(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.ESRCH)
}

func requireDir(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return classify(missing(err))
	}
	if !info.IsDir() {
		return invalid("path %s is not a directory", path)
	}
	return nil
}
