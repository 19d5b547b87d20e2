package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Jail confines a VMM. It gets a user of its own, a cgroup where the host has
// them, and as its root a small file system in memory that holds only what it is
// given. The mounts belong to the VMM's namespace, and end with it.
type Jail struct {
	// Jailer, if set, is Firecracker's, which then enters the root and drops privileges.
	Jailer string
	// Shows are host paths that appear read-only in the same place, if they exist.
	Shows []string
}

// Libraries are what a dynamically linked VMM has to be shown.
var Libraries = []string{"/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"}

const (
	// rootOptions leave room for the jailer's copy of Firecracker, and a device state.
	rootOptions = "size=128m,nr_inodes=1024,mode=0755"
	jailerID    = "vm"
)

var devices = []string{"/dev/null", "/dev/urandom", "/dev/kvm", "/dev/net/tun"}

// enter builds the root over dir, in a new mount namespace of the calling thread,
// and makes cmd start in it. It returns the root.
func (j *Jail) enter(dir string, user int, cmd *exec.Cmd) (_ *os.File, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWIPC); err != nil {
		return nil, os.NewSyscallError("unshare", err)
	}
	unix.Umask(0o022) // now the thread's own
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return nil, err
	}
	console, err := detach(filepath.Join(dir, Console))
	if err != nil {
		return nil, err
	}
	defer console.Close()
	if err := errors.Join(os.Chown(console.Name(), user, user), mount("aenv", dir, "tmpfs", unix.MS_NOSUID, rootOptions)); err != nil {
		return nil, err
	}
	root := dir
	if j.Jailer != "" {
		root = filepath.Join(dir, filepath.Base(cmd.Path), jailerID, "root")
	}
	if err := errors.Join(os.MkdirAll(root, 0o755), attach(console, filepath.Join(root, Console), true)); err != nil {
		return nil, err
	}
	for _, path := range j.Shows {
		if err := show(path, root); err != nil {
			return nil, err
		}
	}
	opened, err := os.Open(root)
	if err != nil {
		return nil, err
	}
	if j.Jailer != "" {
		id := strconv.Itoa(user)
		cmd.Args = append([]string{j.Jailer, "--id", jailerID, "--exec-file", cmd.Path, "--uid", id, "--gid", id, "--chroot-base-dir", dir, "--"}, cmd.Args[1:]...)
		cmd.Path = j.Jailer
	} else if err := pivot(root, user, cmd); err != nil {
		opened.Close()
		return nil, err
	}
	cmd.Dir = "/"
	return opened, nil
}

// pivot does what the jailer would.
func pivot(root string, user int, cmd *exec.Cmd) error {
	for _, path := range devices {
		var device unix.Stat_t
		if unix.Stat(path, &device) != nil {
			continue
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(root+path), 0o755), makeDevice(root+path, &device, user)); err != nil {
			return err
		}
	}
	if err := errors.Join(show(cmd.Path, root), os.Chown(root, user, user), os.Chdir(root)); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(user), Gid: uint32(user)}
	return os.NewSyscallError("umount", unix.Unmount(".", unix.MNT_DETACH))
}

// show does nothing for a path that is absent, or that root has already.
func show(path, root string) error {
	target := root + path
	if _, err := os.Lstat(target); err == nil {
		return nil
	}
	tree, err := detach(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer tree.Close()
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	return attach(tree, target, false)
}

// detach returns a mount of path that lies in no namespace yet.
func detach(path string) (*os.File, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, &fs.PathError{Op: "open_tree", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// attach mounts a tree on target, which must not exist.
func attach(tree *os.File, target string, writable bool) error {
	var stat unix.Statx_t
	err := unix.Statx(int(tree.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
	switch {
	case err != nil:
	case stat.Mode&unix.S_IFMT == unix.S_IFDIR:
		err = unix.Mkdir(target, 0o755)
	default:
		err = unix.Mknod(target, unix.S_IFREG, 0)
	}
	if err == nil {
		err = unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("mount %s in the jail: %w", tree.Name(), err)
	}
	if writable {
		return nil
	}
	return mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "")
}

func makeDevice(path string, like *unix.Stat_t, user int) error {
	if err := unix.Mknod(path, like.Mode&unix.S_IFMT|0o600, int(like.Rdev)); err != nil {
		return &fs.PathError{Op: "mknod", Path: path, Err: err}
	}
	return os.Lchown(path, user, user)
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}
