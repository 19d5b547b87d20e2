package blockd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"aenv/internal/wait"
)

// tryLock takes a lock that lasts until the file is closed or the process dies.
// It returns an EWOULDBLOCK if another holds it.
func tryLock(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		f.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return f, nil
}

// waitLock is tryLock until ctx ends.
func waitLock(ctx context.Context, path string) (*os.File, error) {
	for {
		f, err := tryLock(path)
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return f, err
		} else if !wait.For(ctx, pollInterval) {
			return nil, fmt.Errorf("%s is held by another process: %w", path, ctx.Err())
		}
	}
}
