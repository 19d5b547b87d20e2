package firecracker

import (
	"fmt"

	"aenv/runtime"
)

// Err takes a successful exit for the guest's doing: a signal gives another status.
func (v *vm) Err() error {
	err := v.Process.Err()
	if err != nil && v.Succeeded() {
		return fmt.Errorf("%w: %w", runtime.ErrGuestExit, err)
	}
	return err
}
