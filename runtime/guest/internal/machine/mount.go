package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"time"

	fscopy "github.com/tonistiigi/fsutil/copy"
	"golang.org/x/sys/unix"
)

const (
	moduleDir  = "/modules"
	rootDevice = "/dev/vda"
	newRoot    = "/newroot"

	inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

type mount struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

var (
	devMount     = mount{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=0755"}
	systemMounts = []mount{
		devMount,
		{"proc", "/proc", "proc", inert, ""},
		{"sysfs", "/sys", "sysfs", inert, ""},
		{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666"},
		{"tmpfs", "/dev/shm", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
	}
	runMount = mount{"tmpfs", "/run", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=0755"}
	// optionalMounts are of file systems that a kernel may lack.
	optionalMounts = []mount{
		{"mqueue", "/dev/mqueue", "mqueue", inert, ""},
		{"cgroup2", "/sys/fs/cgroup", "cgroup2", inert, ""},
	}
	devLinks = map[string]string{
		"/dev/fd":     "/proc/self/fd",
		"/dev/stdin":  "/proc/self/fd/0",
		"/dev/stdout": "/proc/self/fd/1",
		"/dev/stderr": "/proc/self/fd/2",
	}
)

func (m mount) apply() error {
	if err := os.MkdirAll(m.target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
	}
	return nil
}

// enterRoot makes the first disk the root. This program stays in the initramfs,
// so it never waits for the disk to page it in.
func enterRoot() error {
	if err := devMount.apply(); err != nil {
		return err
	}
	if err := loadModules(); err != nil {
		return err
	}
	root := mount{rootDevice, newRoot, "ext4", unix.MS_NOATIME, lazyTables}
	if err := await(rootDevice, root.apply); err != nil {
		return err
	}
	if err := unix.Unmount("/dev", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount /dev: %w", err)
	}
	if err := os.Chdir(newRoot); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root: %w", err)
	}
	if err := unix.Chroot("."); err != nil {
		return fmt.Errorf("enter the root: %w", err)
	}
	return os.Chdir("/")
}

// loadModules loads the initramfs' modules in lexical order and frees their files.
func loadModules() error {
	entries, err := os.ReadDir(moduleDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		f, err := os.Open(filepath.Join(moduleDir, entry.Name()))
		if err != nil {
			return err
		}
		err = unix.FinitModule(int(f.Fd()), "", 0)
		f.Close()
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("load module %s: %w", entry.Name(), err)
		}
	}
	return os.RemoveAll(moduleDir)
}

// await repeats use until its device has appeared. Only the host knows how long
// is too long, so it merely tells the console what it is waiting for.
func await(device string, use func() error) error {
	for try := 0; ; try++ {
		err := use()
		if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENXIO) && !errors.Is(err, unix.ENODEV) {
			return err
		}
		if try == 200 {
			log.Printf("waiting for %s: %v", device, err)
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// mountRun gives /run a memory of its own, which begins as a copy of the image's.
func mountRun() error {
	image, absent := os.Open(runMount.target)
	if absent != nil {
		return runMount.apply()
	}
	defer image.Close()
	if err := runMount.apply(); err != nil {
		return err
	}
	if err := fscopy.Copy(context.Background(), fdPath(image)+"/.", "/", runMount.target, "/", fscopy.AllowXAttrErrors); err != nil {
		log.Print("copy the image's /run: ", err)
	}
	return nil
}

func mountSystem() error {
	for _, m := range systemMounts {
		if err := m.apply(); err != nil {
			return err
		}
	}
	if err := mountRun(); err != nil {
		return err
	}
	for _, m := range optionalMounts {
		if err := m.apply(); err != nil {
			log.Print(err)
		}
	}
	for link, target := range devLinks {
		if err := os.Symlink(target, link); err != nil {
			return err
		}
	}
	for _, dir := range []string{"/tmp", "/run/lock"} {
		if os.Mkdir(dir, 0o777) != nil {
			continue // the image has its own
		}
		if err := os.Chmod(dir, 0o777|fs.ModeSticky); err != nil {
			return err
		}
	}
	return nil
}
