package guest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	// maxReply bounds a reply, and each frame of a stream.
	maxReply = 1 << 20
	// probeTime bounds the search for the cause of a broken stream.
	probeTime = 5 * time.Second
)

// The failures that callers of a Daemon can act on. Test with errors.Is.
var (
	// ErrGone is the word of a node's proxy that the sandbox is paused or deleted.
	ErrGone = errors.New("the sandbox is not running")
	// ErrNotFound is a missing path or process.
	ErrNotFound = errors.New("not found")
	// ErrUnknownUser is a user or group that the guest lacks.
	ErrUnknownUser = errors.New("unknown user")
	// ErrNoProgram is a command whose program, or its interpreter, is missing.
	ErrNoProgram = errors.New("no such program")
	// ErrStdinClosed is input for a command that has no open stdin.
	ErrStdinClosed = errors.New("stdin is closed")
)

// Daemon is a client of a guest's Port. Its methods may run concurrently, are
// bounded only by their contexts, and need no program of the guest's image.
//
// A user is NAME or NAME:GROUP, each a name or a number; the empty one is the
// guest's default. File calls have root's rights: their user owns what they
// create, and relative paths start at that user's home.
type Daemon struct {
	transport http.RoundTripper
	token     string
}

// NewDaemon returns a client that sends requests for http://guest:49983 to
// transport, with the access token of the guest's last Init.
func NewDaemon(transport http.RoundTripper, token string) *Daemon {
	return &Daemon{transport, token}
}

// request is one HTTP call.
type request struct {
	method, path string
	query        url.Values
	header       http.Header
	user         string
	body         io.Reader
}

// open returns the body of a successful reply.
func (d *Daemon) open(ctx context.Context, r request) (io.ReadCloser, error) {
	resp, err := d.ask(ctx, r)
	if err != nil {
		return nil, err
	}
	return resp.Body, nil
}

func (d *Daemon) ask(ctx context.Context, r request) (*http.Response, error) {
	target := url.URL{Scheme: "http", Host: "guest:" + strconv.Itoa(Port), Path: r.path, RawQuery: r.query.Encode()}
	req, err := http.NewRequestWithContext(ctx, r.method, target.String(), r.body)
	if err != nil {
		return nil, err
	}
	if r.header != nil {
		req.Header = r.header
	}
	req.Header.Set("X-Access-Token", d.token)
	if r.user != "" {
		req.SetBasicAuth(r.user, "")
	}
	resp, err := d.transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode/100 == 2 {
		return resp, nil
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 16<<10))
	var f failure
	if json.Unmarshal(body, &f) != nil || f.Message == "" {
		return nil, fmt.Errorf("status %d: %.256q", resp.StatusCode, body)
	}
	return nil, &f
}

// do makes a call, and decodes its reply into out unless that is nil.
func (d *Daemon) do(ctx context.Context, r request, out any) error {
	body, err := d.open(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	reply, err := io.ReadAll(io.LimitReader(body, maxReply+1))
	switch {
	case err != nil:
		return err
	case len(reply) > maxReply:
		return fmt.Errorf("the reply exceeds %d MiB", maxReply>>20)
	case out == nil:
		return nil
	}
	return json.Unmarshal(reply, out)
}

type object = map[string]any

// rpc makes a unary Connect call.
func (d *Daemon) rpc(ctx context.Context, path, user string, in object, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	header := http.Header{"Content-Type": {"application/json"}, "Connect-Protocol-Version": {"1"}}
	return d.do(ctx, request{method: http.MethodPost, path: path, header: header, user: user, body: bytes.NewReader(body)}, out)
}

// failure is an error that the daemon or a proxy sent.
type failure struct {
	Code    any // a Connect code, or an HTTP status
	Message string
}

// Error is short, and safe to show on a terminal.
func (f *failure) Error() string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, fmt.Sprintf("%.1024s", f.Message))
}

func (f *failure) Is(target error) bool {
	code := fmt.Sprint(f.Code)
	switch target {
	case ErrGone:
		return code == "502" && strings.Contains(f.Message, "was not found")
	case ErrNotFound:
		return code == "not_found" || code == "404" && !strings.HasPrefix(f.Message, "no such route")
	case ErrUnknownUser:
		return (code == "unauthenticated" || code == "401") && strings.HasPrefix(f.Message, "invalid username")
	case ErrNoProgram:
		return code == "invalid_argument" && strings.HasPrefix(f.Message, ErrNoProgram.Error())
	case ErrStdinClosed:
		return code == "failed_precondition" && strings.HasSuffix(f.Message, "has no open stdin")
	case errExists:
		return code == "already_exists"
	}
	return false
}

// explain asks, after a stream broke, whether that was because the sandbox went.
func (d *Daemon) explain(ctx context.Context, broken error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	if err := d.do(ctx, request{method: http.MethodGet, path: "/health"}, nil); errors.Is(err, ErrGone) {
		return err
	}
	return broken
}

// wrap names the call in an error.
func wrap(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), err)
}
