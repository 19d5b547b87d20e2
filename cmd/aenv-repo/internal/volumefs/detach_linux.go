package volumefs

import (
	"bytes"
	"fmt"
	"os/exec"

	"golang.org/x/sys/unix"
)

const needs = "access to /dev/fuse, and root or fusermount3"

func detach(dir string) error {
	if unix.Unmount(dir, unix.MNT_DETACH) == nil {
		return nil
	}
	helper := "/bin/fusermount3"
	for _, name := range []string{"fusermount", "fusermount3"} {
		if path, err := exec.LookPath(name); err == nil {
			helper = path
		}
	}
	if out, err := exec.Command(helper, "-u", "-z", dir).CombinedOutput(); err != nil {
		return fmt.Errorf("unmount %s: %w: %s", dir, err, bytes.TrimSpace(out))
	}
	return nil
}
