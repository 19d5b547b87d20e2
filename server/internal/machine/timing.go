package machine

import (
	"fmt"
	"strings"
	"sync"
	"time"
)

// Timing holds how long each step of a machine's latest start or capture took. Its
// methods may run concurrently.
type Timing struct {
	mu    sync.Mutex
	last  time.Time
	steps []string
}

// Timing returns the machine's own, which outlasts it.
func (m *Machine) Timing() *Timing { return m.clock }

func (t *Timing) begin() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last, t.steps = time.Now(), nil
}

// Lap ends a step. A nil Timing ignores it.
func (t *Timing) Lap(name string) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.last, t.steps = now, append(t.steps, step(name, now.Sub(t.last)))
}

// Precede adds a step that came before the others, if it took any time. A nil Timing ignores it.
func (t *Timing) Precede(name string, took time.Duration) {
	if t == nil || took == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.steps = append([]string{step(name, took)}, t.steps...)
}

func step(name string, took time.Duration) string {
	return fmt.Sprintf("%s;dur=%.2f", name, took.Seconds()*1000)
}

// String gives the steps as the value of a Server-Timing header. A nil Timing has none.
func (t *Timing) String() string {
	if t == nil {
		return ""
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.Join(t.steps, ", ")
}
