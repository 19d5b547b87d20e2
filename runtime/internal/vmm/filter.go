package vmm

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The filters below hold for the calling thread and its children. They are for
// changing what a VMM does, and confine nothing.

const (
	load    = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	ifEqual = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	answer  = unix.BPF_RET | unix.BPF_K
	// Offsets in struct seccomp_data.
	callNumber, secondArgument, thirdArgument = 0, 24, 32
)

func addFilter(flags uintptr, filter ...unix.SockFilter) (int, error) {
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, os.NewSyscallError("seccomp", errno)
	}
	return int(fd), nil
}

// ignoreCall makes a system call succeed and do nothing.
func ignoreCall(number uint32) error {
	_, err := addFilter(0,
		unix.SockFilter{Code: load, K: callNumber},
		unix.SockFilter{Code: ifEqual, K: number, Jf: 1},
		unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ERRNO}, // with error 0
		unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ALLOW})
	return err
}

// ignoreAdvice makes one kind of madvise succeed and do nothing.
func ignoreAdvice(advice uint32) error {
	_, err := addFilter(0,
		unix.SockFilter{Code: load, K: callNumber},
		unix.SockFilter{Code: ifEqual, K: unix.SYS_MADVISE, Jf: 3},
		unix.SockFilter{Code: load, K: thirdArgument},
		unix.SockFilter{Code: ifEqual, K: advice, Jf: 1},
		unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ERRNO},
		unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ALLOW})
	return err
}

// holdRequest makes an ioctl wait for a word through the returned file.
func holdRequest(request uint32) (*os.File, error) {
	fd, err := addFilter(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER,
		unix.SockFilter{Code: load, K: callNumber},
		unix.SockFilter{Code: ifEqual, K: unix.SYS_IOCTL, Jf: 3},
		unix.SockFilter{Code: load, K: secondArgument},
		unix.SockFilter{Code: ifEqual, K: request, Jf: 1},
		unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_USER_NOTIF},
		unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ALLOW})
	if err != nil {
		return nil, err
	}
	_ = unix.SetNonblock(fd, true) // so that Go polls it; fails only over a bad descriptor
	return os.NewFile(uintptr(fd), "held calls"), nil
}

// Holding runs launch, which leads the VMM to its Command.HeldRequest. It lets that
// go on once meanwhile has succeeded, and otherwise kills the VMM. It is called once.
func (p *Process) Holding(launch, meanwhile func() error) error {
	failure := make(chan error, 1)
	go func() {
		var err error
		for first := true; err == nil; first = false { // an interrupted call is made again
			id, held := p.awaitHeld()
			if !held {
				break
			}
			if first {
				err = meanwhile()
			}
			if err != nil {
				_ = p.Stop()
				break
			}
			reply := struct {
				id, value    uint64
				errno, flags uint32
			}{id: id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
			_ = withDescriptor(p.held, func(fd int) error { return ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&reply)) })
		}
		failure <- err
	}()
	err := launch()
	p.held.Close()
	if cause := <-failure; cause != nil {
		return cause
	}
	return err
}

// awaitHeld returns false once p.held is closed.
func (p *Process) awaitHeld() (id uint64, held bool) {
	raw, err := p.held.SyscallConn()
	if err != nil {
		return 0, false
	}
	var notice [10]uint64 // struct seccomp_notif
	err = raw.Read(func(fd uintptr) bool {
		// Receiving would wait, whatever the descriptor's flags say.
		ready := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		for _, err := unix.Poll(ready, 0); err == unix.EINTR; {
			_, err = unix.Poll(ready, 0)
		}
		return ready[0].Revents&unix.POLLIN != 0 && ioctl(int(fd), unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&notice)) == nil
	})
	return notice[0], err == nil
}

func ioctl(fd int, request uintptr, arg unsafe.Pointer) error {
	for {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(arg)); errno == 0 {
			return nil
		} else if errno != unix.EINTR {
			return errno
		}
	}
}
