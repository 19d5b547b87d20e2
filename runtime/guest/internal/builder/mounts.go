package builder

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	rooted "github.com/containerd/continuity/fs"
	fscopy "github.com/tonistiigi/fsutil/copy"
	"golang.org/x/sys/unix"

	"aenv/internal/buildstep"
)

// privateDir is in memory, and only the container's own process sees it.
const privateDir = "/run/aenv/private"

var systemTargets = []string{"/proc", "/sys", "/dev", "/etc/hosts", "/etc/resolv.conf"}

const hosts = "127.0.0.1\tlocalhost " + hostname + "\n::1\tlocalhost ip6-localhost ip6-loopback\n"

func (j *job) mountAll() error {
	const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err := errors.Join(
		os.MkdirAll(privateDir, 0o700), unix.Mount("tmpfs", privateDir, "tmpfs", 0, "mode=700"), os.WriteFile(privateDir+"/hosts", []byte(hosts), 0o644),
		mount("proc", "/proc", "proc", inert, ""),
		mount("sysfs", "/sys", "sysfs", inert|unix.MS_RDONLY, ""),
		mount("tmpfs", "/dev", "tmpfs", unix.MS_NOSUID, "mode=755,size=64m"),
		mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,gid=5,mode=620,ptmxmode=666"),
		mount("shm", "/dev/shm", "tmpfs", inert, "mode=1777,size=64m"),
		bind(privateDir+"/hosts", "/etc/hosts", true), bind("/etc/resolv.conf", "/etc/resolv.conf", true),
	)
	for _, device := range []string{"null", "zero", "full", "random", "urandom", "tty", "mqueue"} {
		if exists("/dev/" + device) {
			err = errors.Join(err, bind("/dev/"+device, "/dev/"+device, false))
		}
	}
	for name, target := range map[string]string{
		"ptmx": "pts/ptmx", "core": "/proc/kcore", "fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	} {
		err = errors.Join(err, os.Symlink(target, buildstep.Root+"/dev/"+name))
	}
	for _, m := range slices.SortedStableFunc(slices.Values(j.Run.Mounts), func(a, b buildstep.Mount) int { return strings.Compare(a.Target, b.Target) }) {
		if err != nil {
			break
		} else if err = j.mountOne(m); err != nil {
			err = fmt.Errorf("the %s mount on %s: %w", m.Kind, m.Target, err)
		}
	}
	return err
}

func (j *job) mountOne(m buildstep.Mount) error {
	secret, given := j.Secrets[m.ID]
	switch {
	case m.Kind == buildstep.Tmpfs && m.Size > 0:
		return mount("tmpfs", m.Target, "tmpfs", unix.MS_NOSUID, fmt.Sprint("size=", m.Size))
	case m.Kind == buildstep.Tmpfs:
		return mount("tmpfs", m.Target, "tmpfs", unix.MS_NOSUID, "")
	case m.Kind == buildstep.SecretEnv, m.Kind == buildstep.Secret && !given:
		return nil
	case m.Kind == buildstep.Secret:
		file := filepath.Join(privateDir, nameOf(m.Target))
		return errors.Join(os.WriteFile(file, secret, 0), os.Chown(file, m.UID, m.GID), os.Chmod(file, fs.FileMode(m.Mode).Perm()), bind(file, m.Target, true))
	}
	tree, err := j.open(m.From)
	if err != nil {
		return err
	}
	if m.Kind == buildstep.Bind && !m.ReadOnly {
		if tree, err = writableView(tree); err != nil {
			return err
		}
	}
	source, err := rooted.RootPath(tree, m.Path)
	if err != nil || !exists(source) {
		return fmt.Errorf("%q was not found; it may be missing, or left out by .dockerignore", m.Path)
	}
	if m.Kind == buildstep.Cache {
		seed, _ := json.Marshal(m.From.Actions) // which came as JSON
		name := nameOf(m.ID, seed)
		if source = filepath.Join(cacheDir, name); !exists(source) {
			err = errors.Join(os.MkdirAll(cacheDir, 0o700), fscopy.Copy(context.Background(), tree, cleaned(m.Path), cacheDir, name))
		}
	}
	return errors.Join(err, bind(source, m.Target, m.ReadOnly))
}

// writableView returns a directory that shows the tree, and whose changes go with the step.
func writableView(tree string) (string, error) {
	dir, err := os.MkdirTemp(workDir, "")
	if err != nil {
		return "", err
	}
	return dir + "/view", errors.Join(
		os.Mkdir(dir+"/view", 0o755), os.Mkdir(dir+"/upper", 0o755), os.Mkdir(dir+"/work", 0o700),
		unix.Mount("overlay", dir+"/view", "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", tree, dir)),
	)
}

// stub returns a target's place in the stage, where it makes a directory or a file if there is nothing.
func stub(target string, directory bool) (string, error) {
	path, err := rooted.RootPath(buildstep.Root, target)
	switch {
	case err != nil || exists(path):
		return path, err
	case directory:
		return path, os.MkdirAll(path, 0o755)
	}
	return path, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, nil, 0o644))
}

func mount(source, target, kind string, flags uintptr, options string) error {
	path, err := stub(target, true)
	if err != nil {
		return err
	}
	return os.NewSyscallError("mount "+target, unix.Mount(source, path, kind, flags, options))
}

func bind(source, target string, readOnly bool) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	path, err := stub(target, info.IsDir())
	if err == nil {
		err = unix.Mount(source, path, "", unix.MS_BIND, "")
	}
	if err == nil && readOnly {
		err = unix.Mount("", path, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")
	}
	return os.NewSyscallError("mount "+target, err)
}
