package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"aenv/runtime/network/egress"
	"aenv/server/internal/machine"
)

// minWakeTime is the least that a sandbox runs after traffic has resumed it.
const minWakeTime = 5 * time.Minute

// Egress is what a sandbox may reach, as its owner put it.
type Egress struct {
	egress.Rules
	Internet *bool `json:"internet,omitempty"` // nil if nobody said
}

// Ingress is how the proxy treats a sandbox's ports.
type Ingress struct {
	Private       bool   `json:"private,omitempty"`
	MaskHost      string `json:"maskHost,omitempty"`
	HideLocalhost bool   `json:"hideLocalhost,omitempty"`
	HTTPSPorts    []int  `json:"httpsPorts,omitempty"`
}

// Effective returns the rules with Internet worked in.
func (e Egress) Effective() egress.Rules {
	if e.Internet != nil && !*e.Internet {
		e.Deny = []string{egress.AllTraffic}
	}
	return e.Rules
}

func (s *Settings) network() machine.Network {
	return machine.Network{Egress: s.Egress.Effective(), HideLocalhost: s.Ingress.HideLocalhost}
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
		if err := m.update(s, v); err != nil {
			return errors.Join(err, apply(old))
		}
		m.note(s, "changed its network rules")
		return nil
	})
}

// Reach returns the machine that takes a sandbox's traffic, or nil if it has
// none. With wake set, a sandbox that resumes on traffic is resumed.
func (m *Manager) Reach(ctx context.Context, id string, wake bool) (vm *machine.Machine, err error) {
	s, err := m.find(id)
	if err != nil {
		return nil, err
	}
	if v := s.now.Load(); !wake || !v.AutoResume {
		return v.machine, nil
	}
	// Taking the turn waits out a pause, into which the request would be lost.
	err = m.inTurn(ctx, s, func(s *sandbox, v view) (err error) {
		if v.State == Paused && !v.DiskOnly {
			if _, err = m.resume(s, v.Record, max(v.Lifetime, minWakeTime)); err != nil {
				m.noteAt(slog.LevelError, s, "cannot resume a sandbox for its traffic", "error", err)
			}
		}
		vm = s.now.Load().machine
		return err
	})
	return vm, err
}
