package blockd

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"aenv/blockdev/internal/fusefs"
)

// Harm is the latest request of each kind that the server has failed while a run
// was open. A field is empty if there was none.
type Harm struct {
	// Disk reached the guest as an I/O error.
	Disk string `json:",omitempty"`
	// Memory may have been another run's, or read-ahead. If not, it has ended the VM.
	Memory string `json:",omitempty"`
}

// Harm says whether storage has failed an open run.
func (c *Client) Harm(ctx context.Context, run string) (Harm, error) {
	return call[Harm](ctx, c, "harm", request{Run: run})
}

func (s *server) harm(name string) (Harm, error) {
	r := s.findRun(name)
	if r == nil {
		return Harm{}, errNoRun(name)
	}
	// Not under r.mu, which a Begin holds while it waits for the store.
	return Harm{Disk: r.diskFailures.since(r.opened), Memory: r.memoryFailures.Load().since(r.opened)}, nil
}

// failures remembers the latest failed request of some devices.
type failures struct {
	deadline time.Duration // of a request
	latest   atomic.Pointer[failure]
}

type failure struct {
	at   time.Time
	text string
}

// note leaves out a request that its caller gave up, as a killed VMM does.
func (f *failures) note(ctx context.Context, op string, began time.Time, err error) error {
	if err != nil && (ctx.Err() == nil || time.Since(began) >= f.deadline) {
		f.latest.Store(&failure{time.Now(), fmt.Sprintf("%s: %.500v", op, err)})
	}
	return err
}

func (f *failures) since(start time.Time) string {
	if f != nil {
		if latest := f.latest.Load(); latest != nil && !latest.at.Before(start) {
			return latest.text
		}
	}
	return ""
}

// noted is a device whose failures are remembered.
type noted struct {
	fusefs.Device
	failures *failures
}

func (n noted) ReadAt(ctx context.Context, p []byte, off int64) error {
	return n.failures.note(ctx, "read", time.Now(), n.Device.ReadAt(ctx, p, off))
}

func (n noted) WriteAt(ctx context.Context, p []byte, off int64) error {
	return n.failures.note(ctx, "write", time.Now(), n.Device.WriteAt(ctx, p, off))
}

func (m memoryFile) ReadAt(ctx context.Context, p []byte, off int64) error {
	return m.failures.note(ctx, "read", time.Now(), m.Ahead.ReadAt(ctx, p, off))
}
