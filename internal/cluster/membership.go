package cluster

import (
	"context"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"aenv/internal/wait"
)

// reportPeriod is the least time between two writes of a node's load.
const reportPeriod = 2 * time.Second

// Membership keeps one node in the cluster. Its methods may run concurrently.
type Membership struct {
	// ID is the node's, and Slot ends the IDs of the sandboxes that begin on it.
	ID, Slot string

	store *Store
	life  time.Duration
	lease atomic.Int64
	// safeUntil is a time before which the lease cannot have ended.
	safeUntil atomic.Pointer[time.Time]
	// well says that etcd has answered the latest call.
	well    atomic.Bool
	changed chan struct{}
	told    string // the Member that etcd has
}

// Join waits for etcd, and enters the node under a lease of the given life. From its
// return no running sandbox can be taken from the node, for as long as it is Safe.
func (s *Store) Join(ctx context.Context, self Member, life time.Duration, log *slog.Logger) (*Membership, error) {
	m := &Membership{ID: self.ID, store: s, life: life, changed: make(chan struct{}, 1)}
	m.safeUntil.Store(new(time.Time))
	return m, wait.Retry(ctx, retryPause, retryPause, func(try int) error {
		err := m.takeSlot(ctx)
		if err == nil {
			err = m.enter(ctx, self)
		}
		if err != nil && try%20 == 1 {
			log.Warn("waiting to join the cluster; check cluster.etcd and the token", "error", err)
		}
		return err
	})
}

// takeSlot finds the same slot each time, since none is ever given up.
func (m *Membership) takeSlot(ctx context.Context) error {
	for try := 0; m.Slot == ""; try++ {
		sum := sha256.Sum256(fmt.Append(nil, m.ID, try))
		slot := strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:SlotLength])
		if holder, err := m.store.create(ctx, slotsDir+slot, m.ID); err != nil {
			return err
		} else if holder == m.ID {
			m.Slot = slot
		}
	}
	return nil
}

func (m *Membership) enter(ctx context.Context, self Member) error {
	asked := time.Now()
	lease, err := m.store.grant(ctx, m.life)
	if err != nil {
		return err
	}
	m.told = ""
	if err := m.report(ctx, self, lease); err != nil {
		return err
	}
	m.lease.Store(int64(lease))
	m.renewed(asked)
	return nil
}

func (m *Membership) report(ctx context.Context, self Member, lease clientv3.LeaseID) error {
	self.Version = version
	if text := encode(self); text != m.told {
		if _, err := m.store.txn(ctx, nil, clientv3.OpPut(nodesDir+m.ID, text, clientv3.WithLease(lease))); err != nil {
			return err
		}
		m.told = text
	}
	return nil
}

// renewed leaves a fifth of the lease for freezing sandboxes, and for clocks that run apart.
func (m *Membership) renewed(asked time.Time) {
	m.safeUntil.Store(new(asked.Add(m.life * 4 / 5)))
	m.well.Store(true)
}

// Safe reports whether the lease certainly still holds.
func (m *Membership) Safe() bool { return time.Now().Before(*m.safeUntil.Load()) }

// Changed has the node described again at once.
func (m *Membership) Changed() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// Hooks are how Keep talks to its node.
type Hooks struct {
	Describe func() Member
	// Doubt is called before the lease can have ended, and must not wait.
	Doubt func()
	// Regain follows once the node has a lease again, and is repeated until it succeeds.
	Regain func(context.Context) error
	Log    *slog.Logger
}

// Keep renews the lease until ctx ends, and leaves it to run out, so that a restart costs nothing.
func (m *Membership) Keep(ctx context.Context, hooks Hooks) {
	doubts := make(chan struct{}, 1)
	regaining := make(chan struct{})
	go func() {
		defer close(regaining)
		m.regain(ctx, doubts, hooks)
	}()
	defer func() { <-regaining }()
	watchdog := time.AfterFunc(time.Until(*m.safeUntil.Load()), func() {
		hooks.Doubt()
		hooks.Log.Warn("cannot renew the node's lease: sandboxes that another node could take over are frozen")
		select {
		case doubts <- struct{}{}:
		default:
		}
	})
	defer watchdog.Stop()
	var renewed time.Time
	for ticker := time.Tick(min(reportPeriod, m.life/6)); ; {
		select {
		case <-ticker:
		case <-m.changed:
		case <-ctx.Done():
			return
		}
		var err error
		if time.Since(renewed) >= m.life/6 {
			if err = m.renew(ctx, hooks.Describe); err == nil {
				renewed = time.Now()
				watchdog.Reset(time.Until(*m.safeUntil.Load()))
			}
		}
		if err == nil {
			err = m.report(ctx, hooks.Describe(), clientv3.LeaseID(m.lease.Load()))
		}
		if err != nil {
			m.well.Store(false)
		}
	}
}

func (m *Membership) renew(ctx context.Context, describe func() Member) error {
	asked := time.Now()
	limited, cancel := context.WithTimeout(ctx, min(callTimeout, m.life/3))
	defer cancel()
	_, err := m.store.client.KeepAliveOnce(limited, clientv3.LeaseID(m.lease.Load()))
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return m.enter(ctx, describe())
	} else if err == nil {
		m.renewed(asked)
	}
	return err
}

func (m *Membership) regain(ctx context.Context, doubts <-chan struct{}, hooks Hooks) {
	for {
		select {
		case <-doubts:
		case <-ctx.Done():
			return
		}
		for !m.Safe() || hooks.Regain(ctx) != nil {
			if !wait.For(ctx, retryPause) {
				return
			}
		}
		hooks.Log.Info("the node has its lease again")
	}
}
