// Package sandbox owns the life of every sandbox on a node.
//
// Each sandbox has one turn. Whoever changes it holds the turn from checking its
// state to recording the new one, so transitions never interleave. The record is
// written before anything that it refers to is removed, so the node may be killed
// at any point.
package sandbox

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"aenv/internal/cluster"
	"aenv/repo"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/observe"
	"aenv/server/internal/pool"
	"aenv/server/internal/template"
)

// Options are what a Manager works with.
type Options struct {
	Host      *machine.Host
	Templates *template.Catalog
	Repo      *repo.Repo
	Dir       string // for the records
	Log       *slog.Logger
	Meter     *observe.Meter
	Ready     []*pool.Pool[*Ready]

	// Cluster is nil for a node that is alone. CheckpointInterval, unless zero, is how
	// often it saves each running sandbox for the others.
	Cluster            *cluster.Membership
	CheckpointInterval time.Duration

	// EndingsDir holds how the last KeptEndings sandboxes ended.
	EndingsDir  string
	KeptEndings int

	// AutoPause decides expiry for a sandbox whose creator did not.
	AutoPause bool
	// IdlePause is the idle policy of a sandbox whose creator gave none.
	IdlePause time.Duration
	// AutoPauseRetention is how long a sandbox paused by expiry is kept; zero is forever.
	AutoPauseRetention time.Duration
	// SnapshotRetention is how long a snapshot is kept unless its request says; zero is forever.
	SnapshotRetention time.Duration
	// CommitDelay is how long a pause waits for a resume before it is uploaded.
	CommitDelay time.Duration
	// GuestTimeout is how long a guest gets to flush its files, or to show that it is well.
	GuestTimeout time.Duration
	// MetricsInterval is how often each running guest is sampled; zero is only on request.
	MetricsInterval time.Duration
}

// Manager holds the sandboxes. Its methods may run concurrently.
type Manager struct {
	opts    Options
	records recordDir
	endings *endingDir
	holds   holds

	ctx    context.Context // ends when Close begins
	cancel context.CancelFunc
	work   sync.WaitGroup

	mu        sync.RWMutex
	sandboxes map[string]*sandbox

	ended     *lru.Cache[string, *history]
	templates *lru.Cache[string, bool] // lately started
	draining  atomic.Bool
	adopting  atomic.Int64
	starting  atomic.Int64
	created   atomic.Int64
	failed    atomic.Int64
}

type sandbox struct {
	turn chan struct{}
	// ctx ends with the sandbox or the Manager.
	ctx    context.Context
	cancel context.CancelFunc
	now    atomic.Pointer[view]
	// naming orders writes of the sandbox's name in the repository.
	naming  sync.Mutex
	history *history
	traffic traffic
	// replacing is set while a rollback or a move has its machine frozen or gone.
	replacing atomic.Bool
	// offering is set while offerAgain is at work, and releasing from when a delete removes its claim.
	offering, releasing atomic.Bool
	// adopting is set until its claim names this node, and disowned once that names another.
	adopting, disowned atomic.Bool
	// concluding guards concluded, which is set once it has an ending.
	concluding sync.Mutex
	concluded  bool
	timed      atomic.Pointer[machine.Timing] // of its latest run

	// These belong to the holder of the turn.
	timer     *time.Timer
	ready     *Ready             // its first run, if that is waiting
	runs      int                // the highest run number tried
	supersede context.CancelFunc // tells the committer that its capture is out of date
	hurry     func()             // tells it to wait no longer
	previous  *machine.Machine   // its last run, which may be yet to exit
}

// view is a sandbox at one moment. It is replaced, never changed.
type view struct {
	Record
	machine *machine.Machine // nil unless it is running
}

func (m *Manager) newSandbox(r Record) *sandbox {
	s := &sandbox{turn: make(chan struct{}, 1), history: new(history), runs: r.Run, supersede: func() {}, hurry: func() {}}
	s.ctx, s.cancel = context.WithCancel(m.ctx)
	s.now.Store(&view{Record: r})
	return s
}

var errClosing = fault.New(fault.ErrBusy, "the node is stopping")

// enter counts a piece of work that Close waits for. The caller calls m.work.Done.
func (m *Manager) enter() error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.ctx.Err() != nil {
		return errClosing
	}
	m.work.Add(1)
	return nil
}

// background runs do unless the Manager is closing.
func (m *Manager) background(do func()) {
	if m.enter() == nil {
		go func() {
			defer m.work.Done()
			do()
		}()
	}
}

func (m *Manager) find(id string) (*sandbox, error) {
	m.mu.RLock()
	s := m.sandboxes[id]
	m.mu.RUnlock()
	if s == nil {
		return nil, m.errGone(id)
	}
	return s, nil
}

func (m *Manager) all() []*sandbox {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

// with waits for a sandbox's turn, and calls do with the sandbox as it then is.
func (m *Manager) with(ctx context.Context, id string, do func(*sandbox, view) error) error {
	s, err := m.find(id)
	if err != nil {
		return err
	}
	return m.inTurn(ctx, s, do)
}

func (m *Manager) inTurn(ctx context.Context, s *sandbox, do func(*sandbox, view) error) error {
	err := m.enter()
	if err != nil {
		return err
	}
	defer m.work.Done()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	m.endIfDead(s)
	if err = s.ctx.Err(); err == nil {
		err = do(s, *s.now.Load())
	}
	if err != nil {
		m.endIfDead(s)
	}
	switch {
	case err == nil || s.ctx.Err() == nil:
		return err
	case m.ctx.Err() != nil:
		return errClosing
	}
	return m.errGone(s.now.Load().ID)
}

// update records a sandbox's new state, shows it, and sets its timer. The caller
// holds the turn. After an error nothing has changed.
func (m *Manager) update(s *sandbox, v view) error {
	if err := m.records.save(v.Record); err != nil {
		return err
	}
	m.show(s, v)
	m.background(func() { m.syncRecord(v.ID) })
	return nil
}

func (m *Manager) show(s *sandbox, v view) {
	s.now.Store(&v)
	if v.machine != nil {
		s.timed.Store(v.machine.Timing())
	}
	m.setTimer(s, v.deadline())
}

// measure counts an operation that has just ended with *err.
func (m *Manager) measure(operation, id string, began time.Time, err *error) {
	m.opts.Meter.Operation(operation, id, time.Since(began), *err)
}

func (m *Manager) syncRecord(id string) {
	if err := m.records.sync(id); err != nil {
		m.opts.Log.Error("cannot sync a record", "sandbox", id, "error", err)
	}
}

// Get returns a sandbox's record.
func (m *Manager) Get(id string) (Record, error) {
	s, err := m.find(id)
	if err != nil {
		return Record{}, err
	}
	if vm := s.now.Load().machine; vm != nil && vm.Err() != nil {
		m.settle(s)
	}
	if r := s.now.Load().Record; r.State != deleted {
		return r, nil
	}
	return Record{}, m.errGone(id)
}

// Search returns the ID of any sandbox that matches.
func (m *Manager) Search(match func(*Record) bool) (id string, ok bool) {
	for _, s := range m.all() {
		if v := s.now.Load(); match(&v.Record) {
			return v.ID, true
		}
	}
	return "", false
}

// List returns all records, in no order.
func (m *Manager) List() []Record {
	all := m.all()
	records := make([]Record, 0, len(all))
	for _, s := range all {
		if r := s.now.Load().Record; r.State != deleted {
			records = append(records, r)
		}
	}
	return records
}
