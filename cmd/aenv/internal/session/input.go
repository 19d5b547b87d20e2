package session

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"

	"aenv/runtime/guest"
)

const (
	stdinBatch = 1 << 20
	readSize   = 64 << 10
	// backlog is how many reads may wait while earlier ones are on their way.
	backlog = 32
	ctrlD   = 4
)

// read delivers stdin, through filter, until it ends. The last read outlives the session.
func read(ctx context.Context, end context.CancelCauseFunc, filter func([]byte) []byte) <-chan []byte {
	reads := make(chan []byte, backlog)
	go func() {
		for {
			data := make([]byte, readSize)
			n, err := os.Stdin.Read(data)
			select {
			case reads <- filter(data[:n]):
			case <-ctx.Done():
				return
			}
			if errors.Is(err, io.EOF) {
				close(reads)
				return
			} else if err != nil {
				end(err) // the command must not take a part for the whole
				return
			}
		}
	}()
	return reads
}

// batches yields all that has been read since the last one, so that a round trip carries much.
func batches(ctx context.Context, reads <-chan []byte) func(yield func([]byte) bool) {
	return func(yield func([]byte) bool) {
		for {
			select {
			case <-ctx.Done():
				return
			case batch, ok := <-reads:
				for len(reads) > 0 && len(batch) < stdinBatch {
					batch = append(batch, <-reads...)
				}
				if !ok || !yield(batch) {
					return
				}
			}
		}
	}
}

func (s Session) passStdin(ctx context.Context, end context.CancelCauseFunc, pid int) {
	var err error
	for batch := range batches(ctx, read(ctx, end, func(b []byte) []byte { return b })) {
		if err = s.Daemon.SendStdin(ctx, pid, batch); err != nil {
			break
		}
	}
	if err == nil {
		err = s.Daemon.CloseStdin(ctx, pid)
	}
	if err != nil && !errors.Is(err, guest.ErrNotFound) && !errors.Is(err, guest.ErrGone) && !errors.Is(err, guest.ErrStdinClosed) {
		if gone := s.Gone(ctx); gone != nil {
			err = gone
		}
		end(err)
	}
}

// passKeys drops what is typed while the connection is broken.
func (s Session) passKeys(ctx context.Context, end context.CancelCauseFunc, pid int, typed bool) {
	if !s.Command.Stdin {
		return
	}
	var e escape
	last := byte('\n')
	for batch := range batches(ctx, read(ctx, end, func(keys []byte) []byte {
		if !typed {
			return keys
		}
		keys, hangUp := e.filter(keys)
		if hangUp {
			end(leave{syscall.SIGHUP, syscall.SIGHUP})
		}
		return keys
	})) {
		if len(batch) > 0 {
			last = batch[len(batch)-1]
			_ = s.Daemon.SendKeys(ctx, pid, batch)
		}
	}
	eof := []byte{ctrlD}
	if last != '\n' && last != '\r' {
		eof = append(eof, ctrlD) // the first only ends the line
	}
	_ = s.Daemon.SendKeys(ctx, pid, eof)
}

// escape finds ssh's way to hang up: ~. at the start of a line. There, ~~ is one tilde.
type escape struct{ inLine, held bool }

func (e *escape) filter(keys []byte) (out []byte, hangUp bool) {
	for _, key := range keys {
		switch {
		case e.held && key == '.':
			return out, true
		case e.held && key != '~':
			out = append(out, '~')
		case !e.held && !e.inLine && key == '~':
			e.held = true
			continue
		}
		out = append(out, key)
		e.held, e.inLine = false, key != '\r' && key != '\n'
	}
	return out, false
}
