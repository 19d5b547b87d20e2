package command

import (
	"bufio"
	"cmp"
	"errors"
	"io"
)

// streamBuffer spares a tar of small files a packet for each.
const streamBuffer = 256 << 10

// piped gives read what write writes. If write fails, read sees a broken
// stream, and the error is write's.
func piped(write func(io.Writer) error, read func(io.Reader) error) error {
	r, w := io.Pipe()
	written := make(chan error, 1)
	go func() {
		buffered := bufio.NewWriterSize(w, streamBuffer)
		err := write(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		w.CloseWithError(err)
		written <- err
	}()
	readErr := read(r)
	r.Close()
	if err := <-written; !errors.Is(err, io.ErrClosedPipe) {
		return cmp.Or(err, readErr)
	}
	return readErr
}
