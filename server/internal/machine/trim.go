package machine

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"aenv/internal/wait"
)

// trimAfter leaves a resumed guest the time to touch what was loaded for it.
const trimAfter = 5 * time.Second

// trim later gives back the cached pages of a memory file that no VMM has mapped: those
// that the guest has not touched, or has its own copy of. A failure costs only that memory.
func (m *Machine) trim(memory string) {
	if !wait.For(m.alive, trimAfter) {
		return
	}
	if f, err := os.Open(memory); err == nil {
		_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
		f.Close()
	}
}
