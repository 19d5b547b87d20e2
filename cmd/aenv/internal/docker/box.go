package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"
	"github.com/gorilla/mux"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"aenv/internal/wait"
	"aenv/runtime/guest"
	"aenv/server/api"
)

const stateVersion, stateSuffix, logSuffix = 1, ".json", ".log"

// state is what the next endpoint needs of a container.
type state struct {
	Version  int
	ID, Name string
	Created  time.Time
	Image    api.Image
	Config   container.Config // with the image's settings filled in
	Host     container.HostConfig
	Sandbox  api.Sandbox

	Status container.ContainerState
	Exits  int // how often its command has ended
	run
}

// run is the latest of a container's command.
type run struct {
	Started, Finished time.Time
	PID               int
	LogStart          int64
	Ports             network.PortMap
	// Served says that a client has run something in it, or has connected to it.
	Served   bool
	ExitCode int
	OOM      bool
	Error    string
}

func (s state) isUp() bool {
	return s.Status == container.StateRunning || s.Status == container.StatePaused
}

func (s state) isRemoved() bool { return s.Status == container.StateRemoving }

// box is a container.
type box struct {
	*Endpoint
	ctx     context.Context // ends with its removal
	cancel  context.CancelFunc
	path    string // of its files, less their suffixes
	daemon  *guest.Daemon
	passive *guest.Daemon // lets the sandbox go idle
	poke    chan struct{} // says that the sandbox may have woken

	removing   atomic.Int32
	turn       sync.Mutex // is held to change Status
	closePorts func()

	mu               sync.Mutex
	state            state
	logSize          int64
	changed          chan struct{} // is closed when either changes
	users, waiters   int
	lastUse, renewed time.Time
}

type passively struct{ http.RoundTripper }

func (p passively) RoundTrip(r *http.Request) (*http.Response, error) {
	r.Header.Set(api.HeaderPassive, "true") // the request is the daemon client's own
	return p.RoundTripper.RoundTrip(r)
}

func (e *Endpoint) newBox(s state) *box {
	transport := e.Node.Transport(s.Sandbox)
	b := &box{
		Endpoint: e, state: s, path: filepath.Join(e.Dir, s.ID), lastUse: time.Now(), changed: make(chan struct{}), poke: make(chan struct{}, 1), closePorts: func() {},
		daemon: guest.NewDaemon(transport, s.Sandbox.EnvdAccessToken), passive: guest.NewDaemon(passively{transport}, s.Sandbox.EnvdAccessToken),
	}
	b.ctx, b.cancel = context.WithCancel(e.ctx)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.boxes[s.ID], e.names[s.Name] = b, b
	return b
}

// adopt takes over a container of an earlier endpoint.
func (e *Endpoint) adopt(file string) error {
	var s state
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &s)
	}
	if err != nil {
		return err
	} else if s.Version != stateVersion {
		return fmt.Errorf("its version is %d, and this program reads %d", s.Version, stateVersion)
	}
	b := e.newBox(s)
	read, err := b.measureLog()
	if s.isUp() {
		_, failed := b.publish(s.Ports)
		b.supervise(b.passive.Known(s.PID, read), false)
		err = errors.Join(err, failed)
	}
	return err
}

func (b *box) now() state {
	s, _, _ := b.watch()
	return s
}

func (b *box) watch() (_ state, logSize int64, changed <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.state, b.logSize, b.changed
}

// await returns the first state that is as wanted, or that of its removal.
func (b *box) await(ctx context.Context, wanted func(state) bool) (state, error) {
	for {
		s, _, changed := b.watch()
		if wanted(s) || s.isRemoved() {
			return s, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return s, ctx.Err()
		}
	}
}

// announce needs mu.
func (b *box) announce() {
	close(b.changed)
	b.changed = make(chan struct{})
}

// change holds even if it cannot be saved.
func (b *box) change(edit func(*state)) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state.isRemoved() {
		return nil
	}
	defer b.announce()
	if edit(&b.state); b.state.isRemoved() {
		return errors.Join(os.Remove(b.path+stateSuffix), os.Remove(b.path+logSuffix))
	}
	text, err := json.Marshal(b.state)
	if err != nil {
		return err
	}
	return renameio.WriteFile(b.path+stateSuffix, text, 0o600, renameio.WithTempDir(b.Dir))
}

// complain is for failures that no client waits to hear of.
func (b *box) complain(what string, err error) {
	if err != nil && b.Endpoint.ctx.Err() == nil {
		b.Log.Warn("cannot "+what, "container", b.now().Name, "error", err)
	}
}

func (e *Endpoint) all() []*box {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.boxes))
}

func noContainer(name string) error {
	return refuse(http.StatusNotFound, "No such container: %s", name)
}

// find takes an ID, a name, or the beginning of an ID.
func (e *Endpoint) find(name string) (found *box, _ error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, b := range []*box{e.boxes[name], e.names[strings.TrimPrefix(name, "/")]} {
		if b != nil {
			return b, nil
		}
	}
	for id, b := range e.boxes {
		if name == "" || !strings.HasPrefix(id, name) {
			continue
		} else if found != nil {
			return nil, invalid("multiple IDs found with provided prefix: %s", name)
		}
		found = b
	}
	if found == nil {
		return nil, noContainer(name)
	}
	return found, nil
}

func withBox(handle func(call, *box) error) func(call) error {
	return func(c call) error {
		b, err := c.find(mux.Vars(c.r)["id"])
		if err != nil {
			return err
		}
		defer b.use()()
		return handle(c, b)
	}
}

// use keeps a container from being taken for abandoned.
func (b *box) use() (done func()) {
	count := func(delta int) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.users, b.lastUse = b.users+delta, time.Now()
	}
	count(1)
	return func() { count(-1) }
}

// lease is how many seconds a sandbox lives on, should the endpoint end.
func (e *Endpoint) lease() *int64 { return new(int64((e.Keep + e.Keep/4 + time.Second).Seconds())) }

// upkeep removes the containers that are abandoned, and prolongs the others' sandboxes.
func (e *Endpoint) upkeep() {
	for more := true; more; more = wait.For(e.ctx, e.Keep/8) {
		for _, b := range e.all() {
			b.mu.Lock()
			if b.users > 0 {
				b.lastUse = time.Now()
			}
			s, used, renewed := b.state, b.lastUse, b.renewed
			b.mu.Unlock()
			if time.Since(used) > e.Keep {
				e.Log.Info("removing a container that nobody has used", "container", s.Name, "since", used.Round(time.Second))
				b.complain("remove a container", b.remove(true))
			} else if used.After(renewed) && s.Status != container.StatePaused {
				b.complain("prolong a container", b.renew())
			}
		}
	}
}

func (b *box) renew() error {
	began := time.Now()
	err := b.Node.SetTimeout(b.ctx, b.now().Sandbox.SandboxID, *b.lease())
	if isAbsent(err) && !b.now().isUp() { // the end of one that is up is noticed with its command's
		return b.remove(true)
	} else if err == nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.renewed = began
	}
	return err
}
