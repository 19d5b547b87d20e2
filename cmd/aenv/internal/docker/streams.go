package docker

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"
	"golang.org/x/sys/unix"

	"aenv/internal/wait"
	"aenv/runtime/guest"
)

// The numbers of the streams.
const stdout, stderr = 1, 2

func (c call) write(message any) error {
	_ = json.NewEncoder(c.w).Encode(message) // the client has left
	c.flush()
	return nil
}

// frames writes Docker's stream of output. It drops what the client has not asked for, or has left before.
type frames struct {
	to       io.Writer
	terminal bool // whose output has no frames
	wanted   [3]bool
}

func (f frames) contentType() string {
	if f.terminal {
		return "application/vnd.docker.raw-stream"
	}
	return "application/vnd.docker.multiplexed-stream"
}

func (f frames) write(stream byte, data []byte) {
	if !f.terminal {
		data = append(binary.BigEndian.AppendUint32([]byte{stream, 0, 0, 0}, uint32(len(data))), data...) //nolint:gosec // A guest's frame has 1 MiB at most.
	}
	if f.wanted[stream] {
		_, _ = f.to.Write(data)
	}
}

type frameWriter struct {
	frames
	stream byte
}

func (w frameWriter) Write(data []byte) (int, error) {
	w.write(w.stream, data)
	return len(data), nil
}

// session is a connection that has left HTTP.
type session struct {
	frames
	// ctx ends when the client has gone, which it has not by ending its input.
	ctx   context.Context
	end   context.CancelFunc
	conn  *net.UnixConn
	input *bufio.Reader
}

// hijack answers the request. The caller must call end.
func (c call) hijack(f frames) (*session, error) {
	conn, buffers, err := http.NewResponseController(c.w).Hijack()
	if err != nil {
		return nil, err
	}
	s := &session{frames: f, conn: conn.(*net.UnixConn), input: buffers.Reader}
	s.ctx, s.end = context.WithCancel(c.ctx)
	s.to = conn
	context.AfterFunc(s.ctx, func() { conn.Close() })
	status := "200 OK"
	if c.r.Header.Get("Upgrade") != "" {
		status = "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp"
	}
	fmt.Fprintf(conn, "HTTP/1.1 %s\r\nContent-Type: %s\r\n\r\n", status, f.contentType())
	if !strings.HasPrefix(c.r.UserAgent(), "Docker-Client/") {
		s.awaitReader()
	}
	return s, nil
}

// awaitReader returns once the client has read all so far. docker-py loses what comes together with the headers.
func (s *session) awaitReader() {
	const every, longest, unknown = 100 * time.Microsecond, 10 * time.Second, 50 * time.Millisecond
	raw, err := s.conn.SyscallConn()
	for began, unread := time.Now(), 1; err == nil && unread > 0 && time.Since(began) < longest; {
		time.Sleep(every + time.Since(began)/8)
		if raw.Control(func(fd uintptr) { unread, err = unix.IoctlGetInt(int(fd), unix.TIOCOUTQ) }) != nil {
			return
		}
	}
	if err != nil { // only Linux tells
		time.Sleep(unknown)
	}
}

// feed gives the client's input to take, which gets nil at its end, and then watches for the client to go.
func (s *session) feed(take func([]byte) error) {
	defer s.end()
	for buffer, ended := make([]byte, 64<<10), false; !ended; {
		n, err := s.input.Read(buffer)
		if ended = err != nil; take != nil && n > 0 && take(buffer[:n]) != nil {
			take = nil // the command reads no more
		}
	}
	if take != nil {
		_ = take(nil) // the command may have ended
	}
	for wait.For(s.ctx, time.Second) {
		if _, err := s.conn.Write(nil); err != nil {
			return
		}
	}
}

// stdinOf returns what feed gives a process's input to. If some is lost on the way, the process is
// killed, so that the rest does not pass for the whole.
func (b *box) stdinOf(s *session, pid int, terminal bool) func([]byte) error {
	return func(data []byte) error {
		defer b.wake()
		_, err := b.await(s.ctx, func(now state) bool { return now.Status != container.StatePaused })
		switch {
		case err != nil:
			return err
		case terminal:
			return b.daemon.SendKeys(b.ctx, pid, data)
		case data == nil:
			err = b.daemon.CloseStdin(b.ctx, pid)
		default:
			err = b.daemon.SendStdin(b.ctx, pid, data)
		}
		if _, broken := errors.AsType[net.Error](err); broken || errors.Is(err, io.EOF) || errors.Is(err, guest.ErrGone) {
			s.write(stderr, fmt.Appendf(nil, "aenv: the command is killed, as some of its input may be lost: %v\n", err))
			b.complain("kill a command", b.daemon.Signal(b.ctx, pid, unix.SIGKILL))
		}
		return err
	}
}

func (c call) attach(b *box) error {
	before, from, _ := b.watch()
	if c.flag("logs") {
		from = 0
	}
	log, err := b.openLog()
	if err != nil {
		return err
	}
	defer log.Close()
	s, err := c.hijack(frames{terminal: before.Config.Tty, wanted: [3]bool{stdout: c.flag("stdout"), stderr: c.flag("stderr")}})
	if err != nil {
		return err
	}
	defer s.end()
	ended := func(now state) bool { return now.Exits > before.Exits || !c.flag("stream") }
	var take func([]byte) error
	if c.flag("stdin") && before.Config.OpenStdin {
		take = func(data []byte) error {
			now, err := b.await(s.ctx, func(now state) bool { return now.isUp() || ended(now) })
			if err != nil || data == nil && !now.Config.StdinOnce {
				return err
			}
			return b.stdinOf(s, now.PID, now.Config.Tty)(data)
		}
	}
	go s.feed(take)
	b.readLog(s.ctx, log, from, ended, func(e entry) { s.write(e.Stream, e.Data) })
	return nil
}

func (c call) resize(b *box) error {
	s := b.now()
	if err := s.needRunning(); err != nil {
		return err
	}
	return c.resizeTo(b, s.PID)
}

func (c call) resizeTo(b *box, pid int) error {
	rows, badRows := strconv.ParseUint(c.query("h"), 10, 16)
	cols, badCols := strconv.ParseUint(c.query("w"), 10, 16)
	if badRows != nil || badCols != nil {
		return invalid("h and w must be numbers of characters")
	}
	defer b.wake()
	err := b.daemon.Resize(c.r.Context(), pid, guest.Size{Rows: int(rows), Cols: int(cols)})
	if errors.Is(err, guest.ErrNotFound) { // it has just ended
		err = nil
	}
	return c.done(http.StatusOK, err)
}
