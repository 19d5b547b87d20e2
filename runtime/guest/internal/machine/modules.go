package machine

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/tools"
	"aenv/runtime/internal/bootvar"
)

// ownModprobe leads to the one that comes with the modules, whatever their version.
const ownModprobe = "/run/aenv/modprobe"

func kernelVersion() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // cannot fail
	return unix.ByteSliceToString(name.Release[:])
}

// modulesDir is outside /usr, so that a program which reads or changes all of that does not meet them.
func modulesDir() string { return "/run/aenv/modules/" + kernelVersion() }

// offerModules shows the kernel's modules where kmod looks for them, and has the kernel load them without kmod.
func offerModules() error {
	device, dir := os.Getenv(bootvar.Modules), modulesDir()
	if device == "" {
		return nil
	}
	if err := errors.Join(
		mount{device, dir, "ext4", unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV, "noload"}.apply(),
		os.MkdirAll("/lib/modules", 0o755), linkIfMissing(dir, "/lib/modules/"+kernelVersion()),
	); err != nil || !tools.Executable(dir+"/modprobe") {
		return err
	}
	if _, missing := tools.Find("modprobe", tools.DefaultPath); missing != nil {
		_ = os.Symlink(ownModprobe, "/sbin/modprobe") // which the package kmod will replace; an image may have no /sbin
	}
	return errors.Join(os.Symlink(dir+"/modprobe", ownModprobe), sysctl("kernel/modprobe", ownModprobe))
}
