package files

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	pb "aenv/runtime/guest/internal/api/filesystempb"
	"aenv/runtime/guest/internal/caller"
)

// WatchDir streams changes, from its start event until the call ends.
func (*Service) WatchDir(ctx context.Context, req *pb.WatchRequest, stream *connect.ServerStream[pb.WatchFrame]) error {
	w, err := watch(ctx, req)
	if err != nil {
		return err
	}
	defer w.close()
	err = stream.Send(&pb.WatchFrame{Kind: &pb.WatchFrame_Start{Start: &pb.Nothing{}}})
	for err == nil {
		select {
		case <-w.ready:
			err = forward(w, stream)
		case <-time.After(caller.From(ctx).Keepalive):
			err = stream.Send(&pb.WatchFrame{Kind: &pb.WatchFrame_Keepalive{Keepalive: &pb.Nothing{}}})
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func forward(w *watcher, stream *connect.ServerStream[pb.WatchFrame]) error {
	changes, err := w.take()
	for _, change := range changes {
		if err := stream.Send(&pb.WatchFrame{Kind: &pb.WatchFrame_Filesystem{Filesystem: change}}); err != nil {
			return err
		}
	}
	return err
}

// CreateWatcher starts collecting changes, until RemoveWatcher.
func (s *Service) CreateWatcher(ctx context.Context, req *pb.WatchRequest) (*pb.Watcher, error) {
	w, err := watch(ctx, req)
	if err != nil {
		return nil, err
	}
	id := rand.Text()
	s.watchers.Store(id, w)
	return &pb.Watcher{WatcherId: id}, nil
}

// GetWatcherEvents returns every change made before the call and not yet returned.
func (s *Service) GetWatcherEvents(_ context.Context, req *pb.Watcher) (*pb.Changes, error) {
	w, ok := s.watchers.Load(req.GetWatcherId())
	if !ok {
		return nil, unknownWatcher(req)
	}
	changes, err := w.(*watcher).take()
	return &pb.Changes{Events: changes}, err
}

// RemoveWatcher ends a watcher.
func (s *Service) RemoveWatcher(_ context.Context, req *pb.Watcher) (*pb.Nothing, error) {
	w, ok := s.watchers.LoadAndDelete(req.GetWatcherId())
	if !ok {
		return nil, unknownWatcher(req)
	}
	w.(*watcher).close()
	return &pb.Nothing{}, nil
}

func unknownWatcher(req *pb.Watcher) error {
	return connect.NewError(connect.CodeNotFound, fmt.Errorf("watcher %q not found", req.GetWatcherId()))
}

func watch(ctx context.Context, req *pb.WatchRequest) (*watcher, error) {
	c, err := caller.Identify(ctx)
	if err != nil {
		return nil, err
	}
	dir := c.Resolve(req.GetPath())
	if err := requireDir(dir); err != nil {
		return nil, err
	}
	if !req.GetAllowNetworkMounts() && onNetwork(dir) {
		return nil, invalid("%s is on a network file system, where changes may go unseen; allow network mounts to watch it", dir)
	}
	w := &watcher{root: dir, recursive: req.GetRecursive()}
	if req.GetIncludeEntry() {
		w.accounts = c.Accounts
	}
	if err := w.start(); err != nil {
		return nil, classify(err)
	}
	return w, nil
}

func onNetwork(path string) bool {
	var st unix.Statfs_t
	if unix.Statfs(path, &st) != nil {
		return false
	}
	switch uint32(st.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC:
		return true
	}
	return false
}
