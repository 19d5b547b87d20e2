package guest

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"
)

const maxOutput = 16 << 20

// Result is how a command ended. Death by a signal is exit code -1.
type Result struct {
	Stdout, Stderr string
	ExitCode       int
}

// Run runs a command by the route that the E2B SDKs use, and waits for its end.
// An exit code other than zero is no error; over 16 MiB of output is. The
// context's deadline, if any, is also the command's. An error comes with the
// output so far.
func (d *Daemon) Run(ctx context.Context, cmd Command) (Result, error) {
	if deadline, ok := ctx.Deadline(); ok {
		if left := max(time.Until(deadline), 1); cmd.Timeout == 0 || left < cmd.Timeout {
			cmd.Timeout = left
		}
	}
	p, err := d.Start(ctx, cmd)
	if err != nil {
		return Result{}, err
	}
	room := maxOutput
	stdout, stderr := capped{room: &room}, capped{room: &room}
	exit, err := p.Wait(&stdout, &stderr)
	return Result{stdout.text.String(), stderr.text.String(), exit.Code}, wrap(err, "guest command")
}

// Run is Daemon.Run with the command's Token.
func (c *Client) Run(ctx context.Context, cmd Command) (Result, error) {
	return Run(ctx, c.transport, cmd)
}

// Run is Daemon.Run with the command's Token, over a transport that leads to
// the daemon, such as a proxy.
func Run(ctx context.Context, transport http.RoundTripper, cmd Command) (Result, error) {
	return NewDaemon(transport, cmd.Token).Run(ctx, cmd)
}

// capped gathers output while there is room, which it may share.
type capped struct {
	text strings.Builder
	room *int
}

func (c *capped) Write(b []byte) (int, error) {
	if *c.room -= len(b); *c.room < 0 {
		return 0, fmt.Errorf("over %d MiB of output", maxOutput>>20)
	}
	return c.text.Write(b)
}
