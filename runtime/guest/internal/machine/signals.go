package machine

import (
	"fmt"
	"os"
	"os/signal"
	"reflect"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// catchSignals leaves no signal that ends PID 1. The kernel drops those without a handler only
// while they are not blocked. They are caught rather than ignored, because commands would inherit that.
func catchSignals() error {
	signal.Notify(make(chan os.Signal, 1),
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGABRT, syscall.SIGPIPE,
		syscall.SIGILL, syscall.SIGTRAP, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGSTKFLT, syscall.SIGSYS)

	// Go leaves 32 and 34 to the C library. They get its stack and flags, and a handler that only returns.
	var action struct{ handler, flags, restorer, mask uintptr }
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGHUP), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0)
	action.handler = reflect.ValueOf(onlyReturn).Pointer()
	for _, number := range []uintptr{32, 34} {
		if errno == 0 {
			_, _, errno = unix.RawSyscall6(unix.SYS_RT_SIGACTION, number, uintptr(unsafe.Pointer(&action)), 0, 8, 0, 0)
		}
	}
	if errno != 0 {
		return fmt.Errorf("catch signals: %w", errno)
	}
	return nil
}

//go:nosplit
func onlyReturn() {}
