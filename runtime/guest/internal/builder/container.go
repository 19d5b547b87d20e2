package builder

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	rooted "github.com/containerd/continuity/fs"
	fscopy "github.com/tonistiigi/fsutil/copy"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/internal/buildstep"
	"aenv/runtime/guest/internal/account"
	"aenv/runtime/guest/internal/tools"
)

// hostname is BuildKit's, which some installers record.
const hostname = "buildkitsandbox"

// runContainer starts this program again as the first process of new namespaces, where it becomes the command.
func (j *job) runContainer() error {
	request, err := json.Marshal(j)
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(context.Background(), buildstep.Program, "container")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(request), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC, Unshareflags: unix.CLONE_NEWNS}
	if j.Run.NoNetwork {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWNET
	}
	targets := slices.Clone(systemTargets)
	for _, m := range j.Run.Mounts {
		if m.Kind != buildstep.SecretEnv {
			targets = append(targets, m.Target)
		}
	}
	defer removeStubs(missing(targets))
	return cmd.Run()
}

// missing lists what has to be made for mounts on the targets, each path before its parent.
func missing(targets []string) (paths []string) {
	for _, target := range targets {
		for path, err := rooted.RootPath(buildstep.Root, target); err == nil && !exists(path); path = filepath.Dir(path) {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	slices.Reverse(paths)
	return paths
}

// removeStubs leaves what the command has filled, and the times of the directories above.
func removeStubs(paths []string) {
	for _, path := range paths {
		stub, err := os.Lstat(path)
		parent, parentErr := os.Stat(filepath.Dir(path))
		if err == nil && parentErr == nil && (stub.IsDir() || stub.Size() == 0) && os.Remove(path) == nil {
			_ = os.Chtimes(filepath.Dir(path), time.Time{}, parent.ModTime()) // it is only a time
		}
	}
}

// enterContainer returns only with an error.
func (j *job) enterContainer() error {
	run := j.Run
	if err := j.mountAll(); err != nil {
		return err
	}
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	if err := errors.Join(
		unix.Dup3(int(null.Fd()), 0, 0), unix.Sethostname([]byte(hostname)), netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}),
		os.Chdir(buildstep.Root), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH), os.Chdir("/"),
	); err != nil {
		return fmt.Errorf("enter the container: %w", err)
	}
	accounts, err := account.Load("/etc")
	if err != nil {
		return err
	}
	user, err := accounts.Lookup(cmp.Or(run.User, "0"))
	if err != nil {
		return err
	}
	groups := []int{int(user.GID)}
	for _, gid := range user.Groups[1:] {
		if !strings.Contains(run.User, ":") {
			groups = append(groups, int(gid))
		}
	}
	if _, err := fscopy.MkdirAll(run.Dir, 0o755, (&owner{UID: int(user.UID), GID: int(user.GID)}).chowner(), nil); err != nil {
		return err
	}
	if err := errors.Join(os.Chdir(run.Dir), syscall.Setgroups(groups), syscall.Setgid(int(user.GID)), syscall.Setuid(int(user.UID))); err != nil {
		return err
	}
	os.Clearenv()
	for _, pair := range slices.Concat([]string{"HOME=" + user.Home}, run.Env, j.Proxy, j.secretVariables()) {
		name, value, _ := strings.Cut(pair, "=")
		if err := os.Setenv(name, value); err != nil {
			return fmt.Errorf("variable %q: %w", name, err)
		}
	}
	program, err := tools.Find(run.Args[0], os.Getenv("PATH"))
	if err != nil {
		return err
	}
	return fmt.Errorf("start %s: %w", program, syscall.Exec(program, run.Args, os.Environ()))
}

func (j *job) secretVariables() (pairs []string) {
	for _, m := range j.Run.Mounts {
		if m.Kind == buildstep.SecretEnv {
			pairs = append(pairs, m.Target+"="+string(j.Secrets[m.ID]))
		}
	}
	return pairs
}
