package process

import (
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
)

// stdio is a command's three descriptors and the daemon's ends of them: either
// a terminal, or pipes.
type stdio struct {
	theirs                []uintptr
	stdin, stdout, stderr *os.File // stdin is nil if the command reads /dev/null
	terminal              *os.File
}

// openStdio gives the descriptors to the user, who could otherwise not reopen
// them as /dev/stdout and its like.
func openStdio(c *caller.Caller, req *pb.StartRequest) (*stdio, error) {
	s := &stdio{}
	var err error
	if req.GetPty() != nil {
		err = s.openTerminal(c, req.GetPty().GetSize())
	} else {
		err = s.openPipes(c, req.Stdin == nil || req.GetStdin())
	}
	if err != nil {
		s.closeTheirs()
		s.closeOurs()
		return nil, err
	}
	return s, nil
}

func (s *stdio) openPipes(c *caller.Caller, withStdin bool) (err error) {
	const readEnd, writeEnd = 0, 1
	if withStdin {
		s.stdin, err = s.openPipe(c, readEnd)
	} else {
		err = s.openNull()
	}
	if err != nil {
		return err
	}
	if s.stdout, err = s.openPipe(c, writeEnd); err != nil {
		return err
	}
	s.stderr, err = s.openPipe(c, writeEnd)
	return err
}

func (s *stdio) openNull() error {
	fd, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", os.DevNull, err)
	}
	s.theirs = append(s.theirs, uintptr(fd))
	return nil
}

// openPipe adds one end of a new pipe to the command's descriptors, and returns the other.
func (s *stdio) openPipe(c *caller.Caller, theirEnd int) (*os.File, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, fmt.Errorf("open a pipe: %w", err)
	}
	s.theirs = append(s.theirs, uintptr(fds[theirEnd]))
	ours := fds[1-theirEnd]
	_, err := unix.FcntlInt(uintptr(ours), unix.F_SETFL, unix.O_NONBLOCK)
	if err == nil {
		err = unix.Fchown(ours, int(c.UID), int(c.GID))
	}
	return os.NewFile(uintptr(ours), "pipe"), os.NewSyscallError("prepare a pipe", err)
}

func (s *stdio) openTerminal(c *caller.Caller, size *pb.Terminal_Size) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	s.terminal = os.NewFile(uintptr(master), "terminal")
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return fmt.Errorf("unlock a terminal: %w", err)
	}
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return fmt.Errorf("open a terminal's peer: %w", errno)
	}
	s.theirs = []uintptr{peer, peer, peer}
	if err := unix.Fchown(int(peer), int(c.UID), -1); err != nil {
		return fmt.Errorf("give a terminal to its user: %w", err)
	}
	return resize(s.terminal, size)
}

func (s *stdio) closeTheirs() {
	for i, fd := range s.theirs {
		if i == 0 || fd != s.theirs[0] {
			unix.Close(int(fd))
		}
	}
}

func (s *stdio) closeOurs() {
	for _, f := range []*os.File{s.stdin, s.stdout, s.stderr, s.terminal} {
		if f != nil {
			f.Close()
		}
	}
}

func resize(terminal *os.File, size *pb.Terminal_Size) error {
	return withFD(terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{
			Col: uint16(min(size.GetCols(), math.MaxUint16)),
			Row: uint16(min(size.GetRows(), math.MaxUint16)),
		})
	})
}

// withFD lends f's descriptor to use, which must not block on it.
func withFD(f *os.File, use func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = use(int(fd)) }); closed != nil {
		return closed
	}
	return err
}
