package machine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/account"
)

// deviceRules give the nodes in /dev the modes and groups that udev would.
var deviceRules = []struct {
	pattern, group string
	mode           os.FileMode
}{
	{"fuse", "root", 0o666},
	{"net/tun", "root", 0o666},
	{"tty", "tty", 0o666},
	{"ptmx", "tty", 0o666},
	{"tty[0-9]*", "tty", 0o620},
	{"ttyS*", "dialout", 0o660},
	{"vd*", "disk", 0o660},
	{"loop*", "disk", 0o660},
	{"btrfs-control", "disk", 0o660},
	{"mem", "kmem", 0o640},
	{"port", "kmem", 0o640},
}

// setUpDevices also makes the nodes whose first use loads their modules.
func setUpDevices() (err error) {
	names, _ := os.ReadFile(modulesDir() + "/modules.devname") // a kernel may have no modules
	for line := range strings.Lines(string(names)) {
		var module, name string
		var major, minor uint32
		if n, _ := fmt.Sscanf(line, "%s %s c%d:%d", &module, &name, &major, &minor); n == 4 {
			err = errors.Join(err, makeNode("/dev/"+name, unix.S_IFCHR, major, minor))
		}
	}
	const loopMajor, loops = 7, 8
	for i := uint32(0); i < loops && strings.Contains(string(names), "loop-control"); i++ {
		err = errors.Join(err, makeNode(fmt.Sprint("/dev/loop", i), unix.S_IFBLK, loopMajor, i))
	}
	accounts, failed := account.Load("/etc")
	if failed != nil {
		return errors.Join(err, failed)
	}
	for _, rule := range deviceRules {
		nodes, _ := filepath.Glob("/dev/" + rule.pattern) // the patterns are valid
		gid := 0
		if owner, unknown := accounts.Lookup("root:" + rule.group); unknown == nil {
			gid = int(owner.GID)
		} else if rule.mode&0o7 == 0 { // or else accounts without a group, which get root's, could use it
			continue
		}
		for _, node := range nodes {
			err = errors.Join(err, os.Chown(node, 0, gid), os.Chmod(node, rule.mode))
		}
	}
	return err
}

func makeNode(path string, kind, major, minor uint32) error {
	err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), unix.Mknod(path, kind|0o600, int(unix.Mkdev(major, minor))))
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}
