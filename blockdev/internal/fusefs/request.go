package fusefs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

var (
	errDeadline = errors.New("gave up at the read deadline")
	errKilled   = errors.New("the caller was killed")
)

// request is the context of one read or write. It ends at the mount's deadline,
// when the file is removed, or when the caller is killed. The timer and goroutine
// behind that are made only once something waits on Done, as few requests do.
type request struct {
	file      *File
	interrupt <-chan struct{}
	thread    uint32
	data      payload

	once  sync.Once
	armed atomic.Pointer[armed]
}

type armed struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
}

func (r *request) Deadline() (time.Time, bool) { return time.Time{}, false }

func (r *request) Done() <-chan struct{} {
	r.once.Do(func() {
		ctx, cancel := context.WithCancelCause(r.file.ctx)
		r.armed.Store(&armed{ctx, cancel})
		go r.watch(ctx, cancel)
	})
	return r.current().Done()
}

func (r *request) Err() error        { return r.current().Err() }
func (r *request) Value(key any) any { return r.current().Value(key) }

func (r *request) current() context.Context {
	if a := r.armed.Load(); a != nil {
		return a.ctx
	}
	return r.file.ctx
}

func (r *request) finish() {
	r.once.Do(func() {})
	if a := r.armed.Load(); a != nil {
		a.cancel(nil)
	}
}

// watch ignores interrupts by any signal but a fatal one: failing a page fault
// would kill the VM. The kernel holds a killed caller until it has an answer.
func (r *request) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	deadline := time.After(r.file.mount.deadline)
	interrupt := r.interrupt
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-deadline:
			cancel(errDeadline)
			return
		case <-interrupt:
		case <-again:
		}
		if killed(r.thread) {
			cancel(errKilled)
			return
		}
		interrupt, again = nil, time.After(100*time.Millisecond)
	}
}

// killed reports whether a thread has SIGKILL pending, which is also how the
// kernel passes on every other fatal signal.
func killed(thread uint32) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	if err != nil {
		return false
	}
	_, rest, _ := strings.Cut(string(status), "\nSigPnd:\t")
	mask, _, _ := strings.Cut(rest, "\n")
	pending, err := strconv.ParseUint(mask, 16, 64)
	return err == nil && pending&(1<<(syscall.SIGKILL-1)) != 0
}

// payload is a fuse.ReadResult that needs no allocation of its own.
type payload []byte

func (p *payload) Bytes([]byte) ([]byte, fuse.Status) { return *p, fuse.OK }
func (p *payload) Size() int                          { return len(*p) }
func (p *payload) Done()                              {}
