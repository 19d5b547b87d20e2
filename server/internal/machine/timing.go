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

// lap ends a step.
func (t *Timing) lap(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.last, t.steps = now, append(t.steps, fmt.Sprintf("%s;dur=%.2f", name, now.Sub(t.last).Seconds()*1000))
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
