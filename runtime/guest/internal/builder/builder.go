// Package builder does the steps of a Dockerfile's build, in a machine whose root is no part of the result.
package builder

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"syscall"

	"aenv/internal/buildstep"
	"aenv/runtime/guest/internal/account"
)

// These are on the builder's own disk. Only the caches outlast a step.
const (
	workDir     = "/work"
	downloadDir = "/downloads"
	cacheDir    = "/caches"
)

type job struct{ buildstep.Request }

// Main does the request on standard input, and returns the exit status.
func Main(args []string) int {
	var j job
	err := json.NewDecoder(os.Stdin).Decode(&j)
	switch {
	case err != nil:
	case len(args) > 0:
		err = j.enterContainer()
	case j.FetchOnly:
		err = j.fetchAll()
	default:
		err = errors.Join(os.MkdirAll(workDir, 0o700), j.do(), os.RemoveAll(workDir), os.RemoveAll(downloadDir))
	}
	if failed, ok := errors.AsType[*exec.ExitError](err); ok && j.Run != nil {
		if status := failed.Sys().(syscall.WaitStatus); status.Signaled() {
			return 128 + int(status.Signal())
		}
		return failed.ExitCode()
	} else if err != nil {
		log.Print(err)
		return 1
	}
	return 0
}

func (j *job) do() (err error) {
	switch {
	case j.Run != nil:
		return j.runContainer()
	case j.Sudoer != "":
		return inRoot(func() error { return account.Add("/etc", j.Sudoer, true) })
	case j.FreeBytes > 0:
		var disk syscall.Statfs_t
		if err = syscall.Statfs(buildstep.Root, &disk); err == nil && int64(disk.Bavail)*disk.Bsize < j.FreeBytes {
			return fmt.Errorf("the disk has %d MiB free, and minFreeDiskMb is %d", int64(disk.Bavail)*disk.Bsize>>20, j.FreeBytes>>20)
		}
		return err
	}
	return j.apply(buildstep.Root, j.Actions)
}

// inRoot has the whole process see the stage as its root for a while.
func inRoot(do func() error) error {
	if err := errors.Join(os.Chdir("/"), syscall.Chroot(buildstep.Root)); err != nil {
		return err
	}
	return errors.Join(do(), syscall.Chroot("."))
}

// open returns the directory of a source.
func (j *job) open(s buildstep.Source) (string, error) {
	switch {
	case s.Input > 0:
		return j.Inputs[s.Input-1], nil
	case s.Download != nil:
		dir, _, err := j.fetch(*s.Download)
		return dir, err
	}
	dir, err := os.MkdirTemp(workDir, "")
	if err != nil {
		return "", err
	}
	return dir, errors.Join(os.Chmod(dir, 0o755), j.apply(dir, s.Actions))
}
