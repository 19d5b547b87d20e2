package sandbox

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"aenv/server/internal/machine"
)

const (
	// idleCommitDelay is the least that an idle sandbox stays local. Most are woken before.
	idleCommitDelay = time.Minute
	// idlePatience is how long an idle pause waits for room in staging, since requests wait for it.
	idlePatience = time.Second
	// minWakeTime is the least that a sandbox runs after traffic has resumed it from a pause.
	minWakeTime = 5 * time.Minute
)

// traffic counts the requests that a sandbox has in progress.
type traffic struct {
	mu   sync.Mutex
	open int
	last time.Time
}

func (t *traffic) add(delta int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open, t.last = t.open+delta, time.Now()
}

// quiet is how long there has been none.
func (t *traffic) quiet() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open > 0 {
		return 0
	}
	return time.Since(t.last)
}

// Reach calls use with the machine that takes a sandbox's traffic, or with nil if it has
// none. With wake set, a sandbox that is idle or resumes on traffic is resumed first,
// and is not idle until use returns.
func (m *Manager) Reach(ctx context.Context, id string, wake bool, use func(*machine.Machine)) error {
	s, err := m.find(id)
	if err != nil {
		return err
	}
	v := *s.now.Load()
	if wake && (v.AutoResume || v.IdlePause > 0) || v.Parked || s.replacing.Load() {
		s.traffic.add(1)
		defer s.traffic.add(-1)
		// Taking the turn waits out a pause, a rollback or a move, into which the request would be lost.
		err = m.inTurn(ctx, s, func(s *sandbox, now view) (err error) {
			if (wake || now.Parked) && now.State == Paused && (now.Idle || now.AutoResume && !now.DiskOnly) {
				if _, err = m.resume(s, now.Record, max(now.Lifetime, minWakeTime)); err != nil {
					m.noteAt(slog.LevelError, s, "cannot resume a sandbox for its traffic", "error", err)
				}
			}
			v = *s.now.Load()
			return err
		})
	}
	if err == nil {
		use(v.machine)
	}
	return err
}

// wake resumes a sandbox if it is idle. The caller has the turn.
func (m *Manager) wake(s *sandbox, v view) (view, error) {
	if !v.Idle {
		return v, nil
	}
	_, err := m.resume(s, v.Record, 0)
	return *s.now.Load(), err
}

// pauseWhenIdle ends with the run.
func (m *Manager) pauseWhenIdle(s *sandbox, vm *machine.Machine, after time.Duration) {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	defer context.AfterFunc(vm.Alive(), cancel)()
	s.traffic.add(0)
	for sleep(ctx, after-s.traffic.quiet()) {
		if s.traffic.quiet() < after {
			continue
		}
		// The guest is asked outside the turn, so that no request waits for its answer.
		asked := time.Now()
		if m.askGuest(s, vm.Idle) == nil {
			_ = m.inTurn(ctx, s, func(s *sandbox, v view) error {
				if v.machine == vm && s.traffic.quiet() > time.Since(asked) {
					v.Idle = true
					if err := m.pause(s, v); err != nil {
						m.noteAt(slog.LevelWarn, s, "cannot pause an idle sandbox, which runs on", "error", err)
					}
				}
				return nil
			})
		}
		s.traffic.add(0) // the next try waits as long
	}
}

// settleIdle turns an idle sandbox into one that is paused. The caller has the turn.
func (m *Manager) settleIdle(s *sandbox, v view) error {
	v.Idle = false
	if err := m.amend(s, v); err != nil {
		return err
	}
	s.hurry()
	m.note(s, "paused", "run", v.Run, "memory", true)
	return nil
}
