package guest

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"
)

const (
	maxOutput     = 16 << 20
	maxFrame      = 1 << 20
	flagEndStream = 2
)

// Command is a script for /bin/bash -l -c.
type Command struct {
	Script string
	User   string // empty for the guest's default user
	Token  string // the access token of the last Init
}

// Result is how a command ended. Death by a signal is exit code -1.
type Result struct {
	Stdout, Stderr string
	ExitCode       int
}

// Run runs a command by the route that the E2B SDKs use, and waits for its end.
// An exit code other than zero is no error; over 16 MiB of output is. The
// context's deadline, if any, is also the command's. An error comes with the
// output so far.
func (c *Client) Run(ctx context.Context, cmd Command) (Result, error) {
	return Run(ctx, c.transport, cmd)
}

// Run is Client.Run over a transport that leads to the daemon, such as a proxy.
func Run(ctx context.Context, transport http.RoundTripper, cmd Command) (Result, error) {
	req, err := startRequest(ctx, cmd)
	if err != nil {
		return Result{}, err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return Result{}, fmt.Errorf("guest command: %w", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(io.LimitReader(resp.Body, 1024))
		return Result{}, fmt.Errorf("guest command: status %d: %q", resp.StatusCode, body)
	}
	var t transcript
	if err = t.read(resp.Body); err != nil {
		err = fmt.Errorf("guest command: %w", err)
	}
	return Result{Stdout: string(t.stdout), Stderr: string(t.stderr), ExitCode: t.exitCode}, err
}

func startRequest(ctx context.Context, cmd Command) (*http.Request, error) {
	body, err := json.Marshal(map[string]any{
		"process": map[string]any{"cmd": "/bin/bash", "args": []string{"-l", "-c", cmd.Script}},
		"stdin":   false,
	})
	if err != nil {
		return nil, err
	}
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body))), body...)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://guest/process.Process/Start", bytes.NewReader(frame))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/connect+json")
	req.Header.Set("Connect-Protocol-Version", "1")
	req.Header.Set("X-Access-Token", cmd.Token)
	if cmd.User != "" {
		req.SetBasicAuth(cmd.User, "")
	}
	if deadline, ok := ctx.Deadline(); ok {
		ms := min(max(time.Until(deadline).Milliseconds()+1, 1), 9_999_999_999) // the header has ten digits
		req.Header.Set("Connect-Timeout-Ms", strconv.FormatInt(ms, 10))
	}
	return req, nil
}

// transcript gathers the events of one command.
type transcript struct {
	stdout, stderr []byte
	exitCode       int
	ended          bool
}

// message is an event or the stream's last frame.
type message struct {
	Event struct {
		Data struct{ Stdout, Stderr []byte }
		End  *struct{ ExitCode int }
	}
	Error *struct{ Code, Message string }
}

func (t *transcript) read(r io.Reader) error {
	for {
		m, last, err := readMessage(r)
		switch {
		case err != nil:
			return err
		case m.Error != nil && m.Error.Code == "deadline_exceeded":
			return context.DeadlineExceeded
		case m.Error != nil:
			return fmt.Errorf("%.64q: %.1024q", m.Error.Code, m.Error.Message)
		case last && !t.ended:
			return errors.New("the stream ended before the command did")
		case last:
			_, _ = r.Read(make([]byte, 1)) // seeing the end frees the connection for reuse
			return nil
		case m.Event.End != nil:
			t.exitCode, t.ended = m.Event.End.ExitCode, true
		}
		t.stdout = append(t.stdout, m.Event.Data.Stdout...)
		t.stderr = append(t.stderr, m.Event.Data.Stderr...)
		if len(t.stdout)+len(t.stderr) > maxOutput {
			return fmt.Errorf("over %d MiB of output", maxOutput>>20)
		}
	}
}

func readMessage(r io.Reader) (m message, last bool, err error) {
	var header [5]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return m, false, fmt.Errorf("read frame: %w", err)
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > maxFrame {
		return m, false, fmt.Errorf("frame of %d bytes exceeds the limit of %d", size, maxFrame)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return m, false, fmt.Errorf("read frame: %w", err)
	}
	if err := json.Unmarshal(body, &m); err != nil {
		return m, false, fmt.Errorf("decode frame: %w", err)
	}
	return m, header[0]&flagEndStream != 0, nil
}
