package density

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

const (
	freedMiB = 256
	// regainTime is how long the host gets to take freed memory back.
	regainTime = 30 * time.Second
	// fillCommand leaves pages that differ, and do not compress.
	fillCommand = "head -c 256M /dev/urandom >/dev/shm/big && echo ok"
)

// balloon has a guest fill and free some memory, and then pauses it.
func (b *bench) balloon() (err error) {
	fmt.Fprintln(b.Progress, "freeing memory in a guest")
	sandbox, err := b.create()
	if err != nil {
		return err
	}
	id := sandbox.SandboxID
	defer func() { err = errors.Join(err, b.rig.Delete(b.ctx, id)) }()
	if err := b.rig.Do(b.ctx, sandbox, fillCommand); err != nil {
		return err
	}
	full, fullErr := b.privateMiB(id)
	deadline := time.After(regainTime)
	if err := errors.Join(fullErr, b.rig.Do(b.ctx, sandbox, "rm /dev/shm/big && echo ok")); err != nil {
		return err
	}
	<-deadline
	after, afterErr := b.privateMiB(id)
	stored, err := b.rig.Stored(func() error { return errors.Join(b.rig.Pause(b.ctx, id), b.rig.AwaitDurable(b.ctx, id)) })
	b.report.Add("regained by the host within 30 s", "MiB", []float64{full - after}, "freed by the guest", []float64{freedMiB}).Floor = 0.8
	b.report.Add("stored by a pause after that", "MiB", []float64{stored}, "freed by the guest", []float64{freedMiB})
	return errors.Join(afterErr, err)
}

// privateMiB returns the memory that a sandbox's VMM has to itself. That is the
// process whose output goes into the sandbox's directory.
func (b *bench) privateMiB(id string) (float64, error) {
	processes, err := procfs.AllProcs()
	for _, p := range processes {
		if output, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/2", p.PID)); strings.HasPrefix(output, filepath.Join(b.rig.Home(), "run", "vms", id)) {
			status, err := p.NewStatus()
			return float64(status.RssAnon) / (1 << 20), err
		}
	}
	return 0, errors.Join(errors.New("found no VMM"), err)
}
