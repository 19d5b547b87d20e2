package guest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"aenv/runtime/guest/internal/control"
)

const (
	processPath   = "/process.Process/"
	flagEndStream = 2
	// maxInput is how much input one call carries.
	maxInput = 1 << 20
)

// Command says what to start: Args, else Script, else an interactive login
// shell if there is a Terminal.
type Command struct {
	Args     []string          // a program, sought in the command's PATH, and its arguments
	Script   string            // for /bin/bash -l -c, or the shell that stands in for it
	User     string            // empty for the guest's default user
	Env      map[string]string // over the sandbox's variables
	Dir      string            // must exist; empty for the sandbox's
	Terminal *Size             // runs the command on a terminal, whose output counts as stdout
	Stdin    bool              // keeps stdin open for SendStdin; otherwise it is /dev/null
	Timeout  time.Duration     // kills the command with all its descendants; 0 means never
	Service  bool              // it does not keep the guest from being Idle
	Token    string            // the access token, where no Daemon supplies it
}

// Size is a terminal's, in characters.
type Size struct{ Cols, Rows int }

func (s Size) wire() object { return object{"size": object{"cols": s.Cols, "rows": s.Rows}} }

// Exit is how a process ended.
type Exit struct {
	Code   int            // -1 after death by a signal
	Signal syscall.Signal // that signal, if this system knows it
	Cause  string         // a timeout or a lack of memory, in the guest's words
}

// Process follows a process in a guest. Either Wait or Close must be called.
type Process struct {
	PID int
	// Lost counts the bytes of output that had left the guest's buffer before this stream began.
	Lost int64

	offset int64 // of its next output
	// selector finds it again. A tag does so even after a rollback has given its PID to another.
	selector object
	daemon   *Daemon
	ctx      context.Context
	stream   io.ReadCloser
}

// Start returns once a command runs. The end of ctx only stops following it.
func (d *Daemon) Start(ctx context.Context, cmd Command) (*Process, error) {
	argv, env := cmd.Args, cmd.Env
	if len(argv) == 0 {
		argv = []string{"/bin/bash", "-l", "-c", cmd.Script}
	}
	in := object{"stdin": cmd.Stdin}
	if cmd.Terminal != nil {
		in["pty"] = cmd.Terminal.wire()
		env = map[string]string{"TERM": "xterm-256color"}
		maps.Copy(env, cmd.Env)
		if len(cmd.Args) == 0 && cmd.Script == "" {
			argv = []string{"/bin/bash", "-i", "-l"}
		}
	}
	process := object{"cmd": argv[0], "args": argv[1:]}
	if len(env) > 0 {
		process["envs"] = env
	}
	if cmd.Dir != "" {
		process["cwd"] = cmd.Dir
	}
	if in["process"], in["tag"] = process, rand.Text(); cmd.Service {
		in["tag"] = control.ServiceTag
	}
	p, err := d.follow(ctx, "Start", cmd.User, cmd.Timeout, 0, in)
	if err == nil && !cmd.Service {
		p.selector = object{"tag": in["tag"]}
	}
	return p, wrap(err, "start a command")
}

// Attach follows a process that runs or ended lately, from the start of its output.
func (d *Daemon) Attach(ctx context.Context, pid int) (*Process, error) {
	return d.Known(pid, 0).Reattach(ctx)
}

// Known returns a process of which so many bytes of output have been read. It takes no call but Reattach.
func (d *Daemon) Known(pid int, read int64) *Process {
	return &Process{PID: pid, offset: read, selector: object{"pid": pid}, daemon: d}
}

// Offset is how far into its output the process has been followed, counting what Wait is writing.
func (p *Process) Offset() int64 { return p.offset }

// Reattach follows the process again after Wait has failed, from the first byte that it
// missed. It gives ErrNotFound if a rollback has undone the process or its output.
func (p *Process) Reattach(ctx context.Context) (*Process, error) {
	again, err := p.daemon.follow(ctx, "Connect", "", 0, p.offset, object{"process": p.selector})
	if err == nil && again.Lost < 0 {
		again.Close()
		err = fmt.Errorf("%w: it has written less than was read", ErrNotFound)
	}
	if err != nil {
		return nil, wrap(err, "attach to process %d", p.PID)
	}
	again.selector = p.selector
	return again, nil
}

func (d *Daemon) follow(ctx context.Context, method, user string, timeout time.Duration, offset int64, in object) (*Process, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body))), body...)
	header := http.Header{"Content-Type": {"application/connect+json"}, "Connect-Protocol-Version": {"1"}, "Aenv-Lossless": {"true"}}
	header.Set(control.HeaderOffset, strconv.FormatInt(offset, 10))
	if timeout > 0 {
		ms := min(timeout.Milliseconds()+1, 9_999_999_999) // the header has ten digits
		header.Set("Connect-Timeout-Ms", strconv.FormatInt(ms, 10))
	}
	//nolint:bodyclose // The Process does.
	resp, err := d.ask(ctx, request{method: http.MethodPost, path: processPath + method, header: header, user: user, body: bytes.NewReader(frame)})
	if err != nil {
		return nil, err
	}
	start, _ := strconv.ParseInt(resp.Header.Get(control.HeaderOffset), 10, 64) // a Start has none
	p := &Process{Lost: start - offset, offset: start, daemon: d, ctx: ctx, stream: resp.Body}
	m, _, err := p.next()
	if err == nil && m.Event.Start == nil {
		err = errors.New("the stream does not open with a start event")
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	p.PID, p.selector = m.Event.Start.PID, object{"pid": m.Event.Start.PID}
	return p, nil
}

// Wait copies output until the process ends; a nil writer drops its share. An
// exit code other than zero is no error, and a Timeout is context.DeadlineExceeded.
// A writer that blocks holds the process up, and nothing is lost.
func (p *Process) Wait(stdout, stderr io.Writer) (Exit, error) {
	defer p.Close()
	var exit *Exit
	for {
		m, last, err := p.next()
		switch {
		case err != nil:
			return Exit{}, err
		case last && exit == nil:
			return Exit{}, errors.New("the stream ended before the command did")
		case last:
			_, _ = p.stream.Read(make([]byte, 1)) // seeing the end frees the connection for reuse
			return *exit, nil
		case m.Event.End != nil:
			exit = &Exit{m.Event.End.ExitCode, signalOf(m.Event.End.Status), strings.TrimPrefix(strings.TrimPrefix(m.Event.End.Error, m.Event.End.Status), ": ")}
		}
		data := m.Event.Data
		p.offset += int64(len(data.Stdout) + len(data.Pty) + len(data.Stderr))
		if err := errors.Join(emit(stdout, data.Stdout), emit(stdout, data.Pty), emit(stderr, data.Stderr)); err != nil {
			return Exit{}, err
		}
	}
}

// Close stops following the process, which runs on.
func (p *Process) Close() { p.stream.Close() }

func emit(w io.Writer, data []byte) error {
	if w == nil || len(data) == 0 {
		return nil
	}
	_, err := w.Write(data)
	return err
}

func signalOf(status string) syscall.Signal {
	for s := syscall.Signal(1); s < 32; s++ {
		if status == "signal: "+s.String() {
			return s
		}
	}
	return 0
}

// message is an event or the stream's last frame.
type message struct {
	Event struct {
		Start *struct{ PID int }
		Data  struct{ Stdout, Stderr, Pty []byte }
		End   *struct {
			ExitCode int
			Status   string
			Error    string
		}
	}
	Error *failure
}

func (p *Process) next() (m message, last bool, err error) {
	var header [5]byte
	if _, err := io.ReadFull(p.stream, header[:]); err != nil {
		return m, false, p.daemon.explain(p.ctx, fmt.Errorf("read frame: %w", err))
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > maxReply {
		return m, false, fmt.Errorf("frame of %d bytes exceeds the limit of %d", size, maxReply)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(p.stream, body); err != nil {
		return m, false, p.daemon.explain(p.ctx, fmt.Errorf("read frame: %w", err))
	}
	switch err := json.Unmarshal(body, &m); {
	case err != nil:
		return m, false, fmt.Errorf("decode frame: %w", err)
	case m.Error == nil:
		return m, header[0]&flagEndStream != 0, nil
	case m.Error.Code == "deadline_exceeded":
		return m, false, context.DeadlineExceeded
	default:
		return m, false, m.Error
	}
}

// SendStdin returns once a command that was started with Stdin has room for data.
func (d *Daemon) SendStdin(ctx context.Context, pid int, data []byte) error {
	return d.send(ctx, pid, "stdin", data)
}

// SendKeys types on a command's terminal.
func (d *Daemon) SendKeys(ctx context.Context, pid int, data []byte) error {
	return d.send(ctx, pid, "pty", data)
}

func (d *Daemon) send(ctx context.Context, pid int, to string, data []byte) error {
	for part := range slices.Chunk(data, maxInput) {
		if err := d.tell(ctx, "SendInput", pid, object{"input": object{to: part}}); err != nil {
			return wrap(err, "send input")
		}
	}
	return nil
}

// CloseStdin ends a command's input. A terminal's is ended by typing Ctrl-D.
func (d *Daemon) CloseStdin(ctx context.Context, pid int) error {
	return wrap(d.tell(ctx, "CloseStdin", pid, object{}), "close stdin")
}

// Signal sends SIGHUP, SIGINT, SIGQUIT, SIGKILL or SIGTERM to a command's process group.
// SIGKILL reaches all its descendants.
func (d *Daemon) Signal(ctx context.Context, pid int, signal syscall.Signal) error {
	return wrap(d.tell(ctx, "SendSignal", pid, object{"signal": int(signal)}), "send signal %d", int(signal))
}

// Resize changes the size of a command's terminal.
func (d *Daemon) Resize(ctx context.Context, pid int, size Size) error {
	return wrap(d.tell(ctx, "Update", pid, object{"pty": size.wire()}), "resize a terminal")
}

func (d *Daemon) tell(ctx context.Context, method string, pid int, in object) error {
	in["process"] = object{"pid": pid}
	return d.rpc(ctx, processPath+method, "", in, nil)
}
