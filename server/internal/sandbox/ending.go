package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"aenv/runtime"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
)

// consoleMark is where a runtime's error begins to quote the console.
const consoleMark = "; its last output:"

// Gone is the error for a sandbox that has failed. It is a fault.ErrNotFound.
type Gone struct{ api.Ending }

func (g Gone) Error() string {
	return `sandbox "` + g.SandboxID + `" was not found: ` + g.Cause()
}

// Cause says how it failed, in the node's words alone.
func (g Gone) Cause() string {
	if g.Infrastructure {
		return "it failed (" + g.Reason + ", infrastructure): " + g.Message
	}
	return "it failed (" + g.Reason + "): " + g.Message
}

func (Gone) Unwrap() error { return fault.ErrNotFound }

func (m *Manager) errGone(id string) error {
	if e, ok := m.endings.get(id); ok && e.Reason != api.Deleted && e.Reason != api.Expired {
		return Gone{e}
	}
	return fault.New(fault.ErrNotFound, "sandbox %.64q was not found", id)
}

// Ending says how a sandbox ended.
func (m *Manager) Ending(id string) (api.Ending, error) {
	// In this order, since a sandbox has its ending before it is forgotten.
	_, err := m.find(id)
	if e, ok := m.endings.get(id); ok {
		return e, nil
	}
	if err == nil {
		err = fault.New(fault.ErrConflict, "sandbox %s has not ended", id)
	}
	return api.Ending{}, err
}

// endingOf explains the end of a machine. The console, which the guest may forge,
// only chooses among the reasons that are the guest's own.
func endingOf(err error, console []string) api.Ending {
	message, _, _ := strings.Cut(err.Error(), consoleMark)
	switch {
	case errors.Is(err, machine.ErrStorage):
		return api.Ending{Reason: api.StorageFailure, Message: message, Infrastructure: true}
	case errors.Is(err, runtime.ErrOutOfMemory):
		return api.Ending{Reason: api.HostOutOfMemory, Message: message, Infrastructure: true}
	case !errors.Is(err, runtime.ErrGuestExit):
		return api.Ending{Reason: api.VMMDied, Message: message, Infrastructure: true}
	}
	e := api.Ending{Reason: api.GuestShutdown, Message: "the guest rebooted or powered off"}
	for _, line := range console {
		switch _, why, panicked := strings.Cut(line, machine.PanicMark); {
		case strings.HasPrefix(why, "Out of memory") || strings.HasPrefix(why, "System is deadlocked on memory"):
			e = api.Ending{Reason: api.GuestOutOfMemory, Message: "the guest's kernel ran out of memory"}
		case panicked:
			e = api.Ending{Reason: api.KernelPanic, Message: "the guest's kernel panicked"}
		}
	}
	return e
}

// conclude gives a sandbox its ending, unless it has one, and takes it out of sight.
// From then on no restart brings it back. It needs no turn, and reports whether it
// was the first.
func (m *Manager) conclude(s *sandbox, e api.Ending) bool {
	s.concluding.Lock()
	defer s.concluding.Unlock()
	if s.concluded {
		return false
	}
	s.concluded = true
	v := s.now.Load()
	harm := v.Harm
	if v.machine != nil {
		harm, e.Console = cmp.Or(v.machine.DiskFailure(), harm), m.opts.Host.Console(v.runName())
		if v.machine.Err() != nil { // it has failed first, whoever comes to end it
			<-v.machine.Alive().Done()
			console := m.opts.Host.Console(v.runName())
			e = endingOf(v.machine.Err(), console)
			e.Console = console
		}
	}
	if harm != "" && !e.Infrastructure {
		e.Message, e.Infrastructure = e.Message+", after its storage had failed: disk "+harm, true
	}
	e.SandboxID, e.Origin, e.CreatedAt, e.EndedAt = v.ID, v.Origin, v.CreatedAt, time.Now().UTC()
	m.opts.Meter.Ending(e)
	if err := m.endings.add(e); err != nil {
		m.opts.Log.Error("cannot store an ending, which is kept in memory for now", "sandbox", v.ID, "error", err)
		// Removing needs no room. A transition in progress may write it again, until destroy.
		_ = m.records.remove(v.ID)
	}
	if e.Reason == api.Deleted || e.Reason == api.Expired {
		m.note(s, e.Reason, "infrastructure", e.Infrastructure)
	} else {
		m.noteAt(slog.LevelError, s, "failed", "reason", e.Reason, "infrastructure", e.Infrastructure, "cause", e.Message, "console", strings.Join(e.Console, "\n"))
	}
	m.forget(s)
	s.cancel()
	return true
}

// end concludes and destroys a sandbox whose turn the caller holds.
func (m *Manager) end(s *sandbox, e api.Ending) {
	m.conclude(s, e)
	m.destroy(s)
}

// endIfDead ends a sandbox whose machine has failed. The caller holds the turn.
func (m *Manager) endIfDead(s *sandbox) {
	if vm := s.now.Load().machine; vm != nil && vm.Err() != nil {
		m.end(s, api.Ending{}) // conclude asks the machine
	}
}

// settle ends a sandbox whose machine has failed, unless a pause has saved it first.
func (m *Manager) settle(s *sandbox) {
	_ = m.inTurn(context.Background(), s, func(*sandbox, view) error { return nil }) // which calls endIfDead
}
