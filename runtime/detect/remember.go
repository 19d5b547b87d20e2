package detect

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"aenv/runtime"
	"aenv/runtime/internal/vmm"
)

// answer is an outcome and everything that it depends on.
type answer struct {
	Key string `json:"key"`
	outcome
}

// remembered returns the outcome for rt that is stored in the directory, or
// else asks and stores it. Callers that share the directory take turns.
func (o Options) remembered(rt runtime.Runtime, ask func() (outcome, error)) (outcome, error) {
	key, err := o.key(rt)
	if err != nil {
		return outcome{}, err
	}
	lock, err := lockDir(o.Dir)
	if err != nil {
		return outcome{}, err
	}
	defer lock.Close()

	path := filepath.Join(o.Dir, rt.Identity().Runtime+".json")
	var known answer
	if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &known) == nil && known.Key == key {
		return known.outcome, nil
	}
	fresh, err := ask()
	// A VMM that fails does so quickly, and perhaps for a reason that will pass.
	if err != nil || fresh.Failure != "" {
		return fresh, err
	}
	data, err := json.Marshal(answer{key, fresh})
	if err != nil {
		return outcome{}, err
	}
	return fresh, os.WriteFile(path, data, 0o600)
}

func (o Options) key(rt runtime.Runtime) (string, error) {
	boot, err := vmm.BootID()
	if err != nil {
		return "", err
	}
	kernel, err := os.Stat(o.Kernel.Image)
	if err != nil {
		return "", fmt.Errorf("guest kernel: %w", err)
	}
	return fmt.Sprintln(boot, rt.Identity(), kernel.Name(), kernel.Size(), kernel.ModTime().UnixNano()), nil
}

func lockDir(dir string) (*os.File, error) {
	if dir == "" {
		return nil, errors.New("no scratch directory was given")
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); err != nil {
		f.Close()
		return nil, &os.PathError{Op: "lock", Path: dir, Err: err}
	}
	return f, nil
}
