package vmm

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// File is a host file that a VMM finds under Name, in its working directory.
type File struct {
	Name, Path string
	Writable   bool
}

// Give shows files to a VMM that has come up. A jailed one gets a node of its own
// for a block device, and needs permission for any other file.
func (p *Process) Give(files ...File) error {
	if p.User == 0 {
		return p.inRoot(func(root int) (err error) {
			for _, f := range files {
				path, absErr := filepath.Abs(f.Path)
				err = errors.Join(err, absErr, os.NewSyscallError("symlink "+f.Name, unix.Symlinkat(path, root, f.Name)))
			}
			return err
		})
	}
	var steps []func() error
	for _, f := range files {
		var stat unix.Stat_t
		if unix.Stat(f.Path, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFBLK {
			steps = append(steps, func() error { return makeDevice("/"+f.Name, &stat, p.User) })
			continue
		}
		tree, err := detach(f.Path)
		if err != nil {
			return err
		}
		defer tree.Close()
		steps = append(steps, func() error { return attach(tree, "/"+f.Name, f.Writable) })
	}
	return p.inJail(steps...)
}

// Mapped returns the name that a given file has in the process's maps.
func (p *Process) Mapped(name string) string {
	if p.User != 0 {
		return "/" + name
	}
	path, _ := filepath.EvalSymlinks(fmt.Sprintf("/proc/%d/cwd/%s", p.pid, name)) // without it, it maps nothing
	return path
}

// Lend creates a file of the given size at path for the VMM to write, under the
// name that it returns. If back succeeds, the VMM can no longer change it.
func (p *Process) Lend(path string, size int64) (name string, back func() error, err error) {
	if path, err = filepath.Abs(path); err != nil {
		return "", nil, err
	}
	// It is never open for writing here, since a child that is just starting would hold that too.
	if err := unix.Mknod(path, unix.S_IFREG|0o600, 0); err != nil {
		return "", nil, &fs.PathError{Op: "create", Path: path, Err: err}
	}
	if size > 0 {
		err = os.Truncate(path, size)
	}
	if err != nil || p.User == 0 {
		return path, func() error { return nil }, err
	}
	name = "lent-" + rand.Text()
	if err := errors.Join(os.Chown(path, p.User, p.User), p.Give(File{name, path, true})); err != nil {
		return "", nil, err
	}
	return name, func() error {
		// Unmounting waits for every CPU. If it fails, the mount ends with the VMM.
		go func() {
			_ = p.inJail(func() error {
				return errors.Join(unix.Unmount("/"+name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW), unix.Unlink("/"+name))
			})
		}()
		return p.reclaim(path)
	}, nil
}

// reclaim relies on the kernel, which grants no lease on a file that is open for writing.
func (p *Process) reclaim(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := errors.Join(file.Chown(0, 0), file.Chmod(0o600)); err != nil {
		return err
	}
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK); errors.Is(err, unix.EAGAIN) {
		return fmt.Errorf("%s keeps its capture open for writing", p.Runtime)
	}
	_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // not every file system has leases
	return nil
}

// Take removes and returns a file that the VMM has written in its working directory.
func (p *Process) Take(name string, limit int64) ([]byte, error) {
	file, err := p.open(name, unix.O_RDONLY|unix.O_NONBLOCK, unix.S_IFREG)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(data)) > limit {
		err = fmt.Errorf("%s wrote more than %d bytes to %s", p.Runtime, limit, name)
	}
	return data, errors.Join(err, p.inRoot(func(root int) error { return unix.Unlinkat(root, name, 0) }))
}

// open opens a file of the given type in the VMM's working directory. The VMM may
// have put anything there, so it follows no link.
func (p *Process) open(name string, flags int, kind uint32) (file *os.File, err error) {
	err = p.inRoot(func(root int) error {
		fd, err := unix.Openat(root, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return &fs.PathError{Op: "open", Path: name, Err: err}
		}
		var stat unix.Stat_t
		if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != kind {
			unix.Close(fd)
			return fmt.Errorf("%s left another kind of file as %s", p.Runtime, name)
		}
		file = os.NewFile(uintptr(fd), name)
		return nil
	})
	return file, err
}

// inRoot calls f with the VMM's working directory, or returns os.ErrClosed after its exit.
func (p *Process) inRoot(f func(root int) error) error { return withDescriptor(p.root, f) }

func withDescriptor(file *os.File, f func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if raw.Control(func(fd uintptr) { err = f(int(fd)) }) != nil {
		return os.ErrClosed
	}
	return err
}

// Seat finds the mount namespace of a jailed VMM that has come up, which its
// jailer may have changed until then. Holding it also keeps the slow end of its
// mounts out of the VMM's exit.
func (p *Process) Seat() error {
	if p.User == 0 {
		return nil
	}
	mounts, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", p.pid))
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDisconnected, err)
	}
	p.mounts.Store(mounts)
	go func() {
		<-p.done
		mounts.Close()
	}()
	if p.pidfd.exited() { // and so the ID may have been another's
		p.mounts.Store(nil)
		return ErrDisconnected
	}
	return nil
}

// inJail takes steps on a thread whose root is the jail's, so that no link leads out.
func (p *Process) inJail(steps ...func() error) error {
	return onOwnThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := withDescriptor(p.mounts.Load(), func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNS) }); err != nil {
			return fmt.Errorf("%w: enter the jail: %w", ErrDisconnected, err)
		}
		for _, step := range steps {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	})
}
