package guest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"aenv/runtime/guest/internal/control"
)

// Init is what a guest is told at the start of each run.
type Init struct {
	// AccessToken replaces the daemon's token. If empty, no request needs one.
	AccessToken string
	// Env is merged over the variables that the guest already has.
	Env map[string]string
	// User and WorkDir are the defaults of commands and file calls. Empty ones
	// keep the present values: at first "user" if that account exists, else
	// root, and the user's home.
	User, WorkDir string
}

// Init starts a run: it sets the guest's clock, reseeds its kernel, applies in
// and closes every earlier connection to the daemon. It retries until the
// daemon answers or ctx ends, so it also waits for a boot or a restore.
func (c *Client) Init(ctx context.Context, in Init) error {
	for name, value := range in.Env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return fmt.Errorf("guest init: variable %q: a name must not be empty or hold '=', and neither name nor value may hold NUL", name)
		}
	}
	req := control.Request{
		Op: control.OpInit, Entropy: make([]byte, control.EntropySize),
		Token: in.AccessToken, Env: in.Env, User: in.User, WorkDir: in.WorkDir,
	}
	var cause error
	for began := time.Now(); ; {
		conn, err := c.dialControl(ctx, began)
		if err == nil {
			rand.Read(req.Entropy)
			req.Time = time.Now()
			err = call(ctx, conn, &req)
		}
		switch {
		case err == nil:
			c.transport.CloseIdleConnections()
			return nil
		case errors.Is(err, control.ErrRefused):
			return fmt.Errorf("guest init: %w", err)
		case ctx.Err() == nil:
			cause = err
		}
		select {
		case <-time.After(time.Millisecond + time.Since(began)/200):
		case <-ctx.Done():
			if cause == nil {
				cause = errors.New("no answer")
			}
			return fmt.Errorf("guest init: %w (last try: %w)", ctx.Err(), cause)
		}
	}
}

// Flush returns once the guest has written all its file systems to disk.
func (c *Client) Flush(ctx context.Context) error {
	conn, err := c.dialControl(ctx, time.Now())
	if err == nil {
		err = call(ctx, conn, &control.Request{Op: control.OpFlush})
	}
	if err != nil {
		return fmt.Errorf("guest flush: %w", err)
	}
	return nil
}

// call makes one round trip and closes conn.
func call(ctx context.Context, conn net.Conn, req *control.Request) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	err := control.WriteRequest(conn, req)
	if err == nil {
		err = control.ReadReply(conn)
	}
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// maxDials is how many unanswered dials dialControl keeps open.
const maxDials = 16

// dialControl returns the outcome of the first dial to have one. A guest that
// is still starting drops SYNs, which TCP would repeat only after seconds, so
// further dials join a silent one. Their spacing, and with it the time that
// each is given, grows with the wait: no guest is too slow.
func (c *Client) dialControl(ctx context.Context, began time.Time) (net.Conn, error) {
	type outcome struct {
		conn net.Conn
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	first := make(chan outcome)
	for {
		spacing := 100*time.Millisecond + time.Since(began)/50
		go func() {
			try, stop := context.WithTimeout(ctx, maxDials*spacing)
			defer stop()
			conn, err := c.dial(try, ControlPort)
			if deadline, _ := try.Deadline(); err != nil && !time.Now().Before(deadline) {
				return
			}
			select {
			case first <- outcome{conn, err}:
			case <-ctx.Done():
				if err == nil {
					conn.Close()
				}
			}
		}()
		select {
		case o := <-first:
			return o.conn, o.err
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(spacing):
		}
	}
}
