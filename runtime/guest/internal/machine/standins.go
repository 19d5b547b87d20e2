package machine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/tools"
)

// standInDir is the initramfs' directory of programs. It may hold "busybox".
const standInDir = "/standins"

// openStandIns adds this program to the directory as sudo, and keeps the
// directory within reach once the root has changed.
func openStandIns() (*os.File, error) {
	if err := os.MkdirAll(standInDir, 0o755); err != nil {
		return nil, err
	}
	if err := errors.Join(os.Chmod("/init", 0o755|fs.ModeSetuid), os.Link("/init", standInDir+"/sudo")); err != nil {
		return nil, err
	}
	return os.Open(standInDir)
}

// offerStandIns shows those that the image needs, and frees the memory of a
// BusyBox that it does not. It reports whether commands need them in their PATH.
func offerStandIns(dir *os.File) (inPath bool, err error) {
	_, noSudo := tools.Find("sudo", tools.DefaultPath)
	hasShell := tools.Executable("/bin/sh") || tools.Executable("/bin/bash")
	if hasShell {
		_ = unix.Unlinkat(int(dir.Fd()), "busybox", 0) // there may be none
		if noSudo == nil {
			return false, nil
		}
	}
	if err := (mount{fdPath(dir), tools.Dir, "", unix.MS_BIND, ""}).apply(); err != nil {
		return false, err
	}
	if inPath = !hasShell || !linkSudo(); tools.Executable(tools.Dir + "/busybox") {
		err = linkApplets()
	}
	return inPath, errors.Join(err, mount{"", tools.Dir, "", unix.MS_REMOUNT | unix.MS_BIND | unix.MS_RDONLY, ""}.apply())
}

// linkSudo puts a link where a package of the real sudo will replace it.
func linkSudo() bool {
	const link, target = "/usr/bin/sudo", tools.Dir + "/sudo"
	old, _ := os.Readlink(link)
	return old == target || os.Symlink(target, link) == nil
}

// linkApplets runs before the daemon, which would take the child's status.
func linkApplets() error {
	const busybox = tools.Dir + "/busybox"
	p, err := os.StartProcess(busybox, []string{busybox, "--install", "-s", tools.Dir}, &os.ProcAttr{Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}})
	if err != nil {
		return err
	}
	state, err := p.Wait()
	if err == nil && !state.Success() {
		return fmt.Errorf("busybox --install: %s", state)
	}
	return err
}

func fdPath(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }
