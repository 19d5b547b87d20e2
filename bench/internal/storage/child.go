package storage

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"aenv/repo/store/oss/osstest"
)

// cost is what a child process took, and what it printed.
type cost struct {
	wall, cpu time.Duration
	peak      int64 // bytes of resident memory
	stdout    []byte
}

// run runs a program in the part's directory, where "repo" and "restic" are the
// two repositories.
func (b *bench) run(program string, args ...string) (cost, error) {
	if strings.ContainsRune(program, filepath.Separator) {
		program, _ = filepath.Abs(program) // if this fails, so does the start
	}
	cmd := exec.CommandContext(b.ctx, program, args...)
	var stdout, stderr bytes.Buffer
	cmd.Dir, cmd.Stdout, cmd.Stderr = b.dir, &stdout, &stderr
	inherited := slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, "RESTIC_") })
	cmd.Env = slices.Concat(inherited, osstest.Env(), []string{
		"AENV_REPO=repo", "RESTIC_REPOSITORY=restic", "RESTIC_PASSWORD=bench", "RESTIC_CACHE_DIR=" + b.path("restic-cache"),
	})
	start := time.Now()
	if err := cmd.Run(); err != nil {
		return cost{}, fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	state := cmd.ProcessState
	return cost{time.Since(start), state.UserTime() + state.SystemTime(), state.SysUsage().(*syscall.Rusage).Maxrss << 10, stdout.Bytes()}, nil
}

// script runs a program once for each line of arguments.
func (b *bench) script(program string, lines ...string) error {
	for _, line := range lines {
		if _, err := b.run(program, strings.Fields(line)...); err != nil {
			return err
		}
	}
	return nil
}
