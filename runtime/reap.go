package runtime

import "aenv/runtime/internal/vmm"

// Reap kills the VMM that was started in dir, by any plug-in and any process,
// and returns once it and its cgroup are gone. It is no error if there is none.
func Reap(dir string) error {
	return vmm.Reap(dir)
}

// Continue lets the VMM in dir go on, if there is one that a SIGSTOP has stopped.
func Continue(dir string) { vmm.Continue(dir) }
