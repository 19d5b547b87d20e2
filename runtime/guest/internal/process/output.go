package process

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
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
	from source
}

func (s *stdio) outputs() []output {
	if s.terminal != nil {
		return []output{{s.terminal, fromTerminal}}
	}
	return []output{{s.stdout, fromStdout}, {s.stderr, fromStderr}}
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
		to.publish(piece{o.from, bytes.Clone(buf[:n])})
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
			to.publish(piece{o.from, bytes.Clone(buf[:n])})
			left -= n
		}
		return nil
	})
}
