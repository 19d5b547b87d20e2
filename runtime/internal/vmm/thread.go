package vmm

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// onOwnThread runs f on a thread that ends with it, so that f may change the
// thread's namespaces, groups and filters.
func onOwnThread(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			done <- f()
			return
		}
		// The first thread stands for the process, and never ends.
		defer runtime.UnlockOSThread()
		done <- onOwnThread(f)
	}()
	return <-done
}
