package sandbox

import (
	"context"
	"errors"
	"time"

	"aenv/server/internal/fault"
)

// SetTimeout makes a running sandbox expire timeout from now, or with atLeast no sooner.
func (m *Manager) SetTimeout(ctx context.Context, id string, timeout time.Duration, atLeast bool) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		if v.Shown() != Running {
			return fault.New(fault.ErrConflict, "sandbox %s is paused: connect to it to resume it with a new timeout", id)
		}
		return s.setEnd(v, timeout, atLeast)
	})
}

// setEnd does not wait for the Owner while the sandbox runs: a node that recovers it allows for that.
func (s *sandbox) setEnd(v view, timeout time.Duration, atLeast bool) error {
	end := time.Now().Add(timeout).UTC()
	if v.repay(); atLeast && !end.After(v.EndAt) {
		return nil
	}
	if v.EndAt = end; v.Asleep() {
		return s.publish(v)
	}
	return s.become(v)
}

// SetRetention sets how long a sandbox is kept after a pause; zero is forever.
// For one that is paused already it counts from now.
func (m *Manager) SetRetention(ctx context.Context, id string, retention time.Duration) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		if v.Retention, v.KeepForever = retention, retention == 0; v.Shown() == Paused {
			v.ExpiresAt = after(retention)
		}
		return s.publish(v)
	})
}

// SetEgress replaces a sandbox's rules. They hold on return, or from its resume.
func (m *Manager) SetEgress(ctx context.Context, id string, e Egress) error {
	return m.with(ctx, id, func(s *sandbox, v view) error {
		apply := func(e Egress) error {
			if v.machine == nil {
				return nil
			}
			return v.machine.SetEgress(e.Effective())
		}
		old := v.Egress
		if err := apply(e); err != nil {
			return err
		}
		v.Egress, v.Egress.Resolved = e, old.Resolved
		if err := s.publish(v); err != nil {
			return errors.Join(err, apply(old))
		}
		s.note("changed its network rules")
		return nil
	})
}
