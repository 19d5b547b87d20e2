package volumefs

import (
	"os"

	"golang.org/x/sys/unix"
)

const needs = "macFUSE"

func detach(dir string) error {
	return os.NewSyscallError("unmount "+dir, unix.Unmount(dir, unix.MNT_FORCE))
}
