package process

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	pb "aenv/runtime/guest/internal/api/processpb"
)

const (
	// Reads start small, so that a quiet command touches little memory.
	firstRead, largestRead = 512, 64 << 10
	// terminalBuffer is more than the kernel holds for a terminal.
	terminalBuffer = 256 << 10
)

// output is one descriptor that a command writes to.
type output struct {
	file *os.File
	wrap func([]byte) *pb.Output
}

func (s *stdio) outputs() []output {
	if s.terminal != nil {
		return []output{{s.terminal, func(b []byte) *pb.Output { return &pb.Output{From: &pb.Output_Pty{Pty: b}} }}}
	}
	return []output{
		{s.stdout, func(b []byte) *pb.Output { return &pb.Output{From: &pb.Output_Stdout{Stdout: b}} }},
		{s.stderr, func(b []byte) *pb.Output { return &pb.Output{From: &pb.Output_Stderr{Stderr: b}} }},
	}
}

// pump publishes the output until it ends or its read deadline passes, and then
// reports to drained. Whatever is written later is read and dropped, so that a
// child left in the background neither blocks nor dies of SIGPIPE.
func (o output) pump(to *feed, drained *sync.WaitGroup, ended <-chan struct{}) {
	defer o.file.Close()
	buf := make([]byte, firstRead)
	for {
		n, err := o.file.Read(buf)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if err != nil {
			drained.Done()
			if errors.Is(err, unix.EIO) {
				<-ended // closing a terminal now would hang up on its command
			}
			return
		}
		to.publish(o.wrap(bytes.Clone(buf[:n])))
		if n == len(buf) && n < largestRead {
			buf = make([]byte, min(8*n, largestRead))
		}
	}
	o.publishBuffered(to, buf)
	drained.Done()
	_ = o.file.SetReadDeadline(never)
	_, _ = io.Copy(io.Discard, o.file)
}

// publishBuffered publishes what the kernel holds now. It reads at most a full
// buffer's worth, because a child may never stop writing.
func (o output) publishBuffered(to *feed, buf []byte) {
	_ = withFD(o.file, func(fd int) error {
		left, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
		if err != nil {
			left = terminalBuffer
		}
		for left > 0 {
			n, err := unix.Read(fd, buf)
			if n <= 0 {
				return err
			}
			to.publish(o.wrap(bytes.Clone(buf[:n])))
			left -= n
		}
		return nil
	})
}
