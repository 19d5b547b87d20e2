package machine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/control"
)

// staging holds a whole disk for a moment, while a directory of it is bound.
const staging = "/run/aenv/disk"

// Mount mounts those drives that no earlier call has. With grow, it extends what is writable.
func (m *Machine) Mount(drives []control.Drive, grow bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if grow {
		if err := extend(rootDevice, "/"); err != nil {
			return fmt.Errorf("extend the root file system: %w", err)
		}
	}
	for _, d := range drives {
		if slices.Contains(m.drives, d) {
			continue
		}
		// All mounts of a disk share one superblock, which is writable if any is.
		writable := slices.ContainsFunc(slices.Concat(m.drives, drives), func(o control.Drive) bool { return o.Disk == d.Disk && !o.ReadOnly })
		if err := mountDrive(d, writable, grow); err != nil {
			return fmt.Errorf("mount disk %d on %s: %w", d.Disk, d.Path, err)
		}
		m.drives = append(m.drives, d)
	}
	return nil
}

func diskDevice(disk int) string { return fmt.Sprintf("/dev/vd%c", 'a'+disk) }

func mountDrive(d control.Drive, writable, grow bool) error {
	device := diskDevice(d.Disk)
	if _, err := os.Stat(device); err != nil {
		return errors.New("the machine has no such disk")
	}
	disk := mount{device, staging, "ext4", unix.MS_NOATIME, lazyTables}
	if !writable {
		disk.flags |= unix.MS_RDONLY
	}
	if err := disk.apply(); errors.Is(err, unix.EINVAL) {
		return errors.New("it holds no ext4 file system that this kernel accepts")
	} else if err != nil {
		return err
	}
	defer func() { _ = unix.Unmount(staging, unix.MNT_DETACH) }()
	if writable && grow {
		if err := extend(device, staging); err != nil {
			return fmt.Errorf("extend its file system: %w", err)
		}
	}

	dir, err := os.OpenInRoot(staging, cmp.Or(strings.TrimPrefix(path.Clean("/"+d.SubPath), "/"), ".")+"/")
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return fmt.Errorf("it has no directory %s", d.SubPath)
	} else if err != nil {
		return err
	}
	defer dir.Close()
	if err := (mount{fdPath(dir), d.Path, "", unix.MS_BIND, ""}).apply(); err != nil || !d.ReadOnly {
		return err
	}
	return mount{"", d.Path, "", unix.MS_REMOUNT | unix.MS_BIND | unix.MS_RDONLY, ""}.apply()
}
