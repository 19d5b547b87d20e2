package qemu

import (
	"encoding/json"
	"fmt"
	"time"

	"aenv/runtime"
)

// noteShutdown tells a guest's own end from a signal, after which QEMU exits with
// the same status.
func (m *monitor) noteShutdown(msg message) {
	var data struct{ Guest bool }
	if msg.Event == "SHUTDOWN" && json.Unmarshal(msg.Data, &data) == nil {
		m.guestExit.Store(data.Guest)
	}
}

func (v *vm) Err() error {
	err := v.Process.Err()
	if err == nil {
		return nil
	}
	select {
	case <-v.monitor.ended: // it has read the last event
	case <-time.After(10 * time.Second):
	}
	if v.monitor.guestExit.Load() {
		return fmt.Errorf("%w: %w", runtime.ErrGuestExit, err)
	}
	return err
}
