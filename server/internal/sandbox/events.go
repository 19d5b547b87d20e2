package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"aenv/server/api"
)

const (
	// maxHistory is how many events, and how many samples, a sandbox keeps.
	maxHistory = 1000
	// keptHistories is how many ended sandboxes keep theirs.
	keptHistories = 1000
	// keptTemplates is how many a node says that it has cached.
	keptTemplates = 32
)

// Event is something that happened to a sandbox.
type Event struct {
	Time    time.Time
	Level   slog.Level
	Message string
	Fields  map[string]string
}

// history is what the node has seen of a sandbox. It is kept in memory only.
type history struct {
	mu      sync.Mutex
	events  []Event
	samples []Sample
}

// push appends an item, and drops the oldest beyond maxHistory.
func push[T any](items []T, item T) []T {
	return append(items[max(0, len(items)+1-maxHistory):], item)
}

// note tells the sandbox's owner and the node's log. args are names and values in turn.
func (m *Manager) note(s *sandbox, message string, args ...any) {
	m.noteAt(slog.LevelInfo, s, message, args...)
}

func (m *Manager) noteAt(level slog.Level, s *sandbox, message string, args ...any) {
	m.opts.Log.Log(context.Background(), level, message, append([]any{"sandbox", s.now.Load().ID}, args...)...)
	fields := map[string]string{}
	for pair := range slices.Chunk(args, 2) {
		fields[fmt.Sprint(pair[0])] = fmt.Sprint(pair[1])
	}
	s.history.mu.Lock()
	defer s.history.mu.Unlock()
	s.history.events = push(s.history.events, Event{time.Now().UTC(), level, message, fields})
}

func (m *Manager) historyOf(id string) (*history, error) {
	s, err := m.find(id)
	if err == nil {
		return s.history, nil
	}
	if h, ok := m.ended.Get(id); ok {
		return h, nil
	}
	return nil, err
}

// Events returns the latest events of a sandbox, which may have ended, oldest first.
func (m *Manager) Events(id string) ([]Event, error) {
	h, err := m.historyOf(id)
	if err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.events), nil
}

// Counts are of new sandboxes, forks included, since the node started.
type Counts struct{ Starting, Created, Failed int64 }

// Census counts the sandboxes by state.
func (m *Manager) Census() api.SandboxCounts {
	counts := api.SandboxCounts{Starting: int(m.starting.Load())}
	for _, s := range m.all() {
		switch v := s.now.Load(); {
		case v.Idle:
			counts.Idle++
		case v.State == Running:
			counts.Running++
		case v.State == Paused:
			counts.Paused++
		}
	}
	return counts
}

// Templates lists those that sandboxes have lately started from, each with a tag.
func (m *Manager) Templates() []string { return slices.Sorted(slices.Values(m.templates.Keys())) }

// Counts returns the present counts.
func (m *Manager) Counts() Counts {
	return Counts{m.starting.Load(), m.created.Load(), m.failed.Load()}
}
