package sandbox_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/sandbox"
	"aenv/server/internal/sandbox/sandboxtest"
)

var seed = flag.Uint64("seed", 1, "of the simulation's choices; the order of goroutines is not fixed")

// TestSimulation takes 10,000 sandboxes through every operation while processes are killed, the store
// fails and leases end. Each client knows what its sandbox must remember, and what may excuse a loss.
func TestSimulation(t *testing.T) {
	for _, c := range []struct {
		name             string
		nodes, sandboxes int
		saveInterval     time.Duration
	}{{"alone", 1, 4000, 0}, {"cluster", 3, 3000, 0}, {"cluster with periodic checkpoints", 3, 3000, 5 * time.Second}} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { simulate(t, c.nodes, c.sandboxes, c.saveInterval) })
		})
	}
}

type simulation struct {
	*sandboxtest.World
	t    *testing.T
	left atomic.Int64 // sandboxes to make
	// crashes counts the faults that may end running sandboxes, and partitions those that may set them back.
	crashes, partitions atomic.Int64

	mu   sync.Mutex
	seen map[string]int
}

func (s *simulation) saw(event string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen[event]++
}

func simulate(t *testing.T, nodeCount, sandboxes int, saveInterval time.Duration) {
	s := &simulation{World: sandboxtest.NewWorld(*seed), t: t, seen: map[string]int{}}
	s.left.Store(int64(sandboxes))
	s.Latency = 50 * time.Millisecond
	s.LoseAnswers(0.02)
	var nodes []*sandboxtest.Node
	for range nodeCount {
		n := s.NewNode()
		n.InCluster, n.Options.SaveInterval, n.Options.SnapshotRetention, n.Options.MetricsInterval = nodeCount > 1, saveInterval, time.Hour, time.Minute
		start(t, n)
		nodes = append(nodes, n)
	}
	var clients sync.WaitGroup
	for i := range 40 {
		clients.Go(func() { (&client{simulation: s, random: rand.New(rand.NewPCG(*seed, uint64(i+1)))}).work() })
	}
	for random := rand.New(rand.NewPCG(*seed, 1000)); s.left.Load() > 0 && !t.Failed(); s.Collect() {
		time.Sleep(time.Duration(random.IntN(30_000)) * time.Millisecond)
		s.strike(random, nodes[random.IntN(len(nodes))])
	}
	clients.Wait()

	time.Sleep(4 * time.Hour) // which ends the sandboxes whose creates got no answer
	s.Collect()
	assert.Empty(t, s.Broken())
	assert.Empty(t, s.Leftovers())
	for _, n := range nodes {
		assert.Zero(t, n.Process().Sandboxes.Census())
		n.Process().Stop()
	}
	t.Log(s.seen)
	wanted := append(slices.Collect(maps.Keys(operations)), "idle", "durable", "failed", "forked a failed one")
	if nodeCount > 1 {
		wanted = append(wanted, "moved")
	}
	if saveInterval > 0 {
		wanted = append(wanted, "recovered")
	}
	for _, event := range wanted {
		assert.Positive(t, s.seen[event], event)
	}
}

// strike returns once the fault is mended.
func (s *simulation) strike(random *rand.Rand, n *sandboxtest.Node) {
	p, ctx := n.Process(), s.t.Context()
	aWhile := func() { time.Sleep(time.Duration(random.IntN(20_000)) * time.Millisecond) }
	restart := func() {
		p.Stop()
		if aWhile(); n.InCluster && random.IntN(2) == 0 {
			s.partitions.Add(1)
			n.EndLease()
			aWhile()
		}
		start(s.t, n)
	}
	switch kind := random.IntN(9); {
	case kind == 0:
		restart()
	case kind <= 2:
		p.KillAfter(1 + random.IntN(100))
		time.Sleep(5 * time.Second)
		p.Kill()
		restart()
	case kind == 3: // the block server, and perhaps the whole host
		s.crashes.Add(1)
		whole := random.IntN(2) == 0
		if whole {
			p.Kill()
		}
		if n.KillVM(""); whole {
			restart()
		}
	case kind == 4:
		s.SetStoreDown(true)
		aWhile()
		s.SetStoreDown(false)
	case kind == 5:
		set := []func(bool){n.SetFull, n.SetReadOnly}[random.IntN(2)]
		set(true)
		time.Sleep(2 * time.Second)
		set(false)
		time.Sleep(10 * time.Second) // in which it records the ends that it has answered
	case !n.InCluster:
	case kind == 6:
		p.Sandboxes.SetDraining(true)
		p.Sandboxes.Drain(ctx, p.Peers)
		p.Sandboxes.SetDraining(false)
	default:
		s.partitions.Add(1)
		n.CutOff()
		time.Sleep(time.Second)
		n.EndLease()
		aWhile()
		require.NoError(s.t, p.Rejoin(ctx))
	}
}

// client uses one sandbox at a time.
type client struct {
	*simulation
	random *rand.Rand
	model
}

// model is what a client knows of its sandbox.
type model struct {
	id        string
	autoPause bool
	shown     sandbox.Phase
	// texts are what its guest may remember: one, unless a call has had no clear answer. ever are all that it has.
	texts, ever []string
	checkpoints map[int]string
	recovery    api.Recovery
	// The counts of faults when it was made. It may also have had its VMM killed, or be due to expire.
	crashesBefore, partitionsBefore int64
	killed, expiring                bool
}

var (
	errEnded    = errors.New("it has ended")
	errNoAnswer = errors.New("no answer")
)

const lifetime = time.Hour

func (c *client) work() {
	for c.left.Add(-1) >= 0 && !c.t.Failed() {
		spec := sandbox.Spec{Settings: sandbox.Settings{Template: "base", AutoPause: c.random.IntN(2) == 0}, Timeout: lifetime}
		spec.IdlePause = time.Duration(c.random.IntN(2)) * 2 * time.Second
		err := c.create(spec, "")
		for step, names := 0, slices.Sorted(maps.Keys(operations)); err == nil && step < 6; step++ {
			name := names[c.random.IntN(len(names))]
			if err = operations[name](c); err == nil {
				c.saw(name)
				time.Sleep(time.Duration(c.random.IntN(3000)) * time.Millisecond)
				err = c.look()
			}
		}
		if err == nil {
			err = c.finish()
		}
		if err != nil && !errors.Is(err, errEnded) {
			c.t.Errorf("%v\n%+v", err, c.model)
		}
	}
}

// persist repeats a call until it succeeds or the sandbox has ended.
func (c *client) persist(call func() error) (err error) {
	for range 2000 {
		if err = call(); err == nil || errors.Is(err, errEnded) || errors.As(err, new(violation)) {
			return err
		}
		time.Sleep(time.Second)
	}
	return fmt.Errorf("it keeps failing: %w", err)
}

type violation struct{ error }

func broken(format string, args ...any) error { return violation{fmt.Errorf(format, args...)} }

func (c *client) on(p *sandboxtest.Process, call func(context.Context, *sandbox.Manager) error) error {
	if p == nil {
		return errNoAnswer
	}
	if err := call(c.t.Context(), p.Sandboxes); p.Process() == p {
		return err
	}
	return errNoAnswer
}

func (c *client) call(call func(context.Context, *sandbox.Manager) error) error {
	return c.on(c.Route(c.t.Context(), c.id), call)
}

// do repeats a call, and looks at the sandbox after each failure. Its phase may then be also another.
func (c *client) do(also sandbox.Phase, call func(context.Context, *sandbox.Manager) error) error {
	return c.persist(func() error {
		err := c.call(call)
		if err != nil && !errors.As(err, new(violation)) {
			return errors.Join(c.look(also), err)
		}
		return err
	})
}

func (c *client) create(spec sandbox.Spec, text string) error {
	c.model = model{autoPause: spec.AutoPause, shown: sandbox.Running, texts: []string{text}, ever: []string{text}, checkpoints: map[int]string{}}
	return c.persist(func() error {
		c.crashesBefore, c.partitionsBefore = c.crashes.Load(), c.partitions.Load()
		return c.on(c.Any(), func(ctx context.Context, m *sandbox.Manager) error {
			r, err := m.Create(ctx, spec)
			c.id = r.ID
			return err
		})
	})
}

// look holds the sandbox against the model.
func (c *client) look(also ...sandbox.Phase) error {
	var r sandbox.Record
	var ending api.Ending
	if err := c.persist(func() error {
		return c.call(func(_ context.Context, m *sandbox.Manager) (err error) {
			if r, err = m.Get(c.id); err != nil {
				ending, err = m.Ending(c.id)
			}
			return err
		})
	}); err != nil {
		return err
	}
	if r.ID == "" && c.shown == sandbox.Paused && !slices.Contains(also, sandbox.Running) {
		return broken("it has ended while it was paused: %+v", ending)
	} else if r.ID == "" {
		return c.judge(ending)
	}
	for event, happened := range map[string]bool{"idle": r.Cause == sandbox.Idle, "durable": r.Durable(), "moved": r.Epoch > 0} {
		if happened {
			c.saw(event)
		}
	}
	if r.Recovery != nil && !r.Recovery.RecoveredAt.Equal(c.recovery.RecoveredAt) {
		if c.crashes.Load() == c.crashesBefore && c.partitions.Load() == c.partitionsBefore && !c.killed && r.Recovery.RecoveredAt.Sub(r.CreatedAt) > time.Minute {
			return broken("it went back without a fault: %+v", r.Recovery)
		}
		c.saw("recovered")
		c.recovery, c.texts, c.shown = *r.Recovery, c.ever, r.Shown()
		maps.DeleteFunc(c.checkpoints, func(id int, _ string) bool { return !hasCheckpoint(r.Checkpoints, id) })
	}
	if r.Shown() != c.shown && !slices.Contains(also, r.Shown()) && !c.expiring {
		return broken("it is %v", r.State)
	}
	c.shown = r.Shown()
	return c.checkCheckpoints(r.Checkpoints)
}

func hasCheckpoint(all []sandbox.Checkpoint, id int) bool {
	return slices.ContainsFunc(all, func(c sandbox.Checkpoint) bool { return c.ID == id })
}

func (c *client) checkCheckpoints(all []sandbox.Checkpoint) error {
	for id := range c.checkpoints {
		if !hasCheckpoint(all, id) {
			return broken("checkpoint %d is lost", id)
		}
	}
	return nil
}

// judge returns errEnded for an ending that has an excuse.
func (c *client) judge(e api.Ending) error {
	switch {
	case e.Reason == api.Expired && !e.Infrastructure && c.expiring && !c.autoPause:
		return errEnded
	case !e.Infrastructure || c.crashes.Load() == c.crashesBefore && !c.killed:
		return broken("it has ended: %+v", e)
	}
	c.saw("failed")
	for id, text := range c.checkpoints {
		var children []sandbox.Child
		err := c.persist(func() error {
			return c.call(func(ctx context.Context, m *sandbox.Manager) (err error) {
				if _, revived := m.Get(c.id); revived == nil { // from an offer that its node could not withdraw in time
					return errEnded
				} else if children, err = m.Fork(ctx, c.id, oneChild(id)); err == nil {
					err = children[0].Err
				}
				return err
			})
		})
		if err != nil {
			return err
		}
		c.saw("forked a failed one")
		return errors.Join(c.checkChild(children[0].Record, []string{text}), errEnded)
	}
	return errEnded
}

func oneChild(checkpoint int) sandbox.ForkOptions {
	return sandbox.ForkOptions{Children: make([]sandbox.Variation, 1), Timeout: lifetime, Checkpoint: checkpoint}
}

func (c *client) checkChild(r sandbox.Record, texts []string) error {
	child := &client{c.simulation, c.random, model{
		id: r.ID, autoPause: r.AutoPause, shown: sandbox.Running, texts: texts, ever: texts, crashesBefore: c.crashesBefore, partitionsBefore: c.partitionsBefore,
	}}
	if err := child.finish(); err != nil && !errors.Is(err, errEnded) {
		c.t.Errorf("a child of %s: %v\n%+v", c.id, err, child.model)
	}
	return nil
}

// finish reads the sandbox once more, and deletes it.
func (c *client) finish() error {
	if err := c.read(); err != nil {
		return err
	}
	return c.persist(func() error {
		return c.call(func(_ context.Context, m *sandbox.Manager) error {
			if err := m.Delete(c.id); !errors.Is(err, fault.ErrNotFound) || errors.Is(err, sandbox.ErrTaken) {
				return err
			}
			return nil
		})
	})
}

func (c *client) connect() error {
	return c.do(sandbox.Running, func(ctx context.Context, m *sandbox.Manager) error {
		_, _, err := m.Connect(ctx, c.id, sandbox.ConnectOptions{Timeout: lifetime})
		if err == nil {
			c.shown = sandbox.Running
		}
		return err
	})
}

// exchange tells the guest a text, unless that is empty, and returns what it then remembers.
func (c *client) exchange(text string) (got string, _ error) {
	err := c.persist(func() error {
		if err := c.connect(); err != nil {
			return err
		}
		if text != "" {
			c.texts, c.ever = append(slices.Clip(c.texts), text), append(slices.Clip(c.ever), text)
		}
		return c.call(func(ctx context.Context, m *sandbox.Manager) (err error) {
			got, err = tell(ctx, m, c.id, text)
			return err
		})
	})
	return got, err
}

func (c *client) read() error {
	for {
		before := c.recovery
		got, err := c.exchange("")
		if err == nil {
			err = c.look()
		}
		switch {
		case err != nil:
			return err
		case c.recovery != before:
			continue
		case !slices.Contains(c.texts, got):
			return broken("its guest remembers %q", got)
		}
		c.texts = []string{got}
		return nil
	}
}

// certain returns what the guest remembers after a call that has captured it, as far as that is known.
func (c *client) certain() (text string, known bool, err error) {
	err = c.look()
	return c.texts[0], err == nil && len(c.texts) == 1, err
}

func (c *client) anyCheckpoint() int {
	ids := append(slices.Sorted(maps.Keys(c.checkpoints)), 0)
	return ids[c.random.IntN(max(1, len(ids)-1))]
}

// withCheckpoint is do for a call that needs one, which a recovery may take away.
func (c *client) withCheckpoint(id int, also sandbox.Phase, call func(context.Context, *sandbox.Manager) error) error {
	return c.do(also, func(ctx context.Context, m *sandbox.Manager) error {
		if _, kept := c.checkpoints[id]; !kept && id != 0 {
			return nil
		}
		return call(ctx, m)
	})
}

var operations = map[string]func(*client) error{
	"read": (*client).read,
	"write": func(c *client) error {
		text, before := fmt.Sprint(c.random.Uint64()), c.recovery
		if _, err := c.exchange(text); err != nil || c.recovery != before {
			return err
		}
		c.texts = []string{text}
		return nil
	},
	"pause": func(c *client) error {
		options := sandbox.PauseOptions{DiskOnly: c.random.IntN(4) == 0, Healthy: c.random.IntN(4) == 0}
		return c.do(sandbox.Paused, func(ctx context.Context, m *sandbox.Manager) error {
			err := m.Pause(ctx, c.id, options)
			if c.shown == sandbox.Paused && errors.Is(err, fault.ErrConflict) {
				return nil
			} else if err == nil && c.Route(ctx, c.id) != nil {
				c.shown = sandbox.Paused
			} else if err == nil {
				return errNoAnswer
			}
			return err
		})
	},
	"checkpoint": func(c *client) error {
		var taken sandbox.Checkpoint
		err := c.do("", func(ctx context.Context, m *sandbox.Manager) (err error) {
			taken, err = m.Checkpoint(ctx, c.id, "", c.random.IntN(2) == 0)
			return err
		})
		if err != nil {
			return err
		}
		text, known, err := c.certain()
		if known {
			c.checkpoints[taken.ID] = text
		}
		return err
	},
	"rollback": func(c *client) error {
		id := c.anyCheckpoint()
		if id == 0 {
			return nil
		}
		return c.withCheckpoint(id, sandbox.Running, func(ctx context.Context, m *sandbox.Manager) error {
			c.texts = append(slices.Clip(c.texts), c.checkpoints[id])
			_, err := m.Rollback(ctx, c.id, id, lifetime)
			if err == nil {
				c.shown, c.texts = sandbox.Running, []string{c.checkpoints[id]}
			}
			return err
		})
	},
	"read a checkpoint's files": func(c *client) error {
		id := c.anyCheckpoint()
		if id == 0 {
			return nil
		}
		return c.withCheckpoint(id, "", func(ctx context.Context, m *sandbox.Manager) error {
			manifest, err := m.CheckpointManifest(ctx, c.id, id)
			if text, found := c.Stored(manifest); err == nil && (!found || text != c.checkpoints[id]) {
				return broken("checkpoint %d holds %q", id, text)
			}
			return err
		})
	},
	"delete a checkpoint": func(c *client) error {
		id := c.anyCheckpoint()
		delete(c.checkpoints, id)
		return c.do("", func(ctx context.Context, m *sandbox.Manager) error {
			if err := m.DeleteCheckpoint(ctx, c.id, id); !errors.Is(err, fault.ErrNotFound) {
				return err
			}
			return nil
		})
	},
	"fork": func(c *client) error {
		var children []sandbox.Child
		id := c.anyCheckpoint() * c.random.IntN(2)
		text := c.checkpoints[id]
		err := c.withCheckpoint(id, "", func(ctx context.Context, m *sandbox.Manager) (err error) {
			if c.random.IntN(2) == 0 {
				children, err = m.Fork(ctx, c.id, oneChild(id))
			} else if seed, failed := m.Seed(ctx, c.id, oneChild(id)); failed != nil {
				err = failed
			} else {
				err = c.on(c.Any(), func(ctx context.Context, other *sandbox.Manager) (err error) {
					children, err = other.Spawn(ctx, seed, oneChild(0).Children)
					return err
				})
			}
			if err == nil {
				err = children[0].Err
			}
			return err
		})
		if _, kept := c.checkpoints[id]; err != nil || id != 0 && !kept {
			return err
		} else if id != 0 {
			return c.checkChild(children[0].Record, []string{text})
		} else if err := c.look(); err != nil {
			return err
		}
		return c.checkChild(children[0].Record, c.texts)
	},
	"snapshot": func(c *client) error {
		name := fmt.Sprint("snapshot-", c.random.Uint64())
		err := c.do("", func(ctx context.Context, m *sandbox.Manager) error {
			_, err := m.Snapshot(ctx, c.id, sandbox.SnapshotOptions{Name: name})
			return err
		})
		if err == nil {
			err = c.look()
		}
		copied := &client{simulation: c.simulation, random: c.random}
		if err == nil {
			err = copied.create(sandbox.Spec{Settings: sandbox.Settings{Template: name}, Timeout: lifetime}, "")
		}
		if err != nil {
			return err
		}
		return c.checkChild(sandbox.Record{ID: copied.id}, c.texts)
	},
	"change its settings": func(c *client) error {
		return c.do("", func(ctx context.Context, m *sandbox.Manager) error {
			return errors.Join(m.SetRetention(ctx, c.id, time.Hour), m.SetEgress(ctx, c.id, sandbox.Egress{Internet: new(false)}))
		})
	},
	"expire": func(c *client) error {
		if c.expiring = c.shown == sandbox.Running; !c.expiring {
			return nil
		}
		defer func() { c.expiring = false }()
		return c.do("", func(ctx context.Context, m *sandbox.Manager) error {
			if c.shown == sandbox.Paused {
				return nil
			}
			return errors.Join(m.SetTimeout(ctx, c.id, 0, false), errors.New("it is yet to expire"))
		})
	},
	"lose its VMM": func(c *client) error { //nolint:unparam // as all the others
		if p := c.Route(c.t.Context(), c.id); p != nil && c.random.IntN(3) == 0 {
			c.killed = true
			p.KillVM(c.id)
		}
		return nil
	},
}
