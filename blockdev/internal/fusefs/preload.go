package fusefs

import (
	"context"
	"sync"
	"syscall"
)

// A Preloader is the Device of an Immutable file that fills the page cache ahead
// of its first reader. Preload is called once, when the file is first opened or
// has its attributes fetched, and every open waits for it. So no read holds a page
// locked meanwhile, on which store would hang for good if this process were killed.
type Preloader interface {
	// Preload passes whole pages of the file to store, which may run concurrently.
	Preload(ctx context.Context, store func(p []byte, off int64) error)
}

// preloading returns a function that returns once the file's Preload has.
func (f *File) preloading() func() {
	preloader, ok := f.device.(Preloader)
	if !ok {
		return func() {}
	}
	return sync.OnceFunc(func() { preloader.Preload(f.ctx, f.store) })
}

func (f *File) store(p []byte, off int64) error {
	if status := f.mount.server.InodeNotifyStoreCache(f.inode, off, p); !status.Ok() {
		return syscall.Errno(status)
	}
	return nil
}
