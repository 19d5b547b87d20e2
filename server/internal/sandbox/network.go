package sandbox

import (
	"context"
	"errors"

	"aenv/runtime/network/egress"
	"aenv/server/internal/machine"
)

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
		if err := m.amend(s, v); err != nil {
			return errors.Join(err, apply(old))
		}
		m.note(s, "changed its network rules")
		return nil
	})
}
