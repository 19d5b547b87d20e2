package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"os"

	"aenv/internal/pool"
	"aenv/runtime"
	"aenv/runtime/network/egress"
)

// Spare is a VMM that waits in a network of its own for any machine to restore.
type Spare struct {
	vmm  runtime.Spare
	link *egress.Link
	dir  string
}

// NewSpares returns a pool for Host.Spares.
func (h *Host) NewSpares(size int) *pool.Pool[*Spare] {
	return pool.New(pool.Recipe[*Spare]{
		Size: size, Make: h.newSpare, Discard: h.discard,
		Good:   func(_ context.Context, s *Spare) bool { return s.alive() },
		Failed: func(err error) { h.Log.Warn("cannot start a VMM ahead of need", "error", err) },
	})
}

func (h *Host) newSpare(ctx context.Context) (_ *Spare, err error) {
	ctx, cancel := context.WithTimeout(ctx, h.Timeout)
	defer cancel()
	s := &Spare{dir: h.dir("spare." + rand.Text()[:12])}
	if s.link, err = h.Networks.Get(egress.Rules{}); err != nil {
		return nil, err
	}
	if err = os.Mkdir(s.dir, 0o700); err == nil {
		s.vmm, err = h.Runtime.Prepare(ctx, s.dir, s.link.Namespace())
	}
	if err != nil {
		h.discard(s)
		return nil, err
	}
	return s, nil
}

func (s *Spare) alive() bool {
	select {
	case <-s.vmm.Done():
		return false
	default:
		return true
	}
}

func (h *Host) discard(s *Spare) {
	var err error
	if s.vmm != nil {
		err = s.vmm.Stop()
	}
	if err := errors.Join(err, runtime.Reap(s.dir), os.RemoveAll(s.dir), s.link.Close()); err != nil {
		h.Log.Warn("cannot free all of a spare VMM", "error", err)
	}
}

// place gives the machine its directory and its network, and if asked
// perhaps a VMM that has come up in them.
func (m *Machine) place(rules egress.Rules, useSpare bool) (vmm runtime.Spare, err error) {
	h := m.host
	if useSpare && h.Spares != nil {
		if s, ok := h.Spares.Take((*Spare).alive); ok {
			if err := errors.Join(s.link.Begin(rules), os.Rename(s.dir, h.dir(m.run))); err != nil {
				h.discard(s)
				return nil, err
			}
			m.link = s.link
			return s.vmm, nil
		}
	}
	if m.link, err = h.Networks.Get(rules); err != nil {
		return nil, err
	}
	return nil, os.Mkdir(h.dir(m.run), 0o700)
}
