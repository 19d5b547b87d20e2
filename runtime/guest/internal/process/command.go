package process

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// savedPath carries a chosen PATH past /etc/profile, which resets it.
	savedPath = "AENV_PATH"
)

// ProfileScript belongs first in /etc/profile.d. It restores the PATH that a
// command was given, before other scripts add to it.
const ProfileScript = `# Written by aenv: /etc/profile has just reset the sandbox's PATH.
if [ -n "${` + savedPath + `-}" ]; then export PATH="$` + savedPath + `"; fi
`

// command is a request, resolved into the arguments of exec.
type command struct {
	path string
	argv []string
	attr syscall.ProcAttr
}

func resolve(c *caller.Caller, config *pb.Command) (*command, error) {
	if config.GetCmd() == "" {
		return nil, errors.New("process.cmd is empty")
	}
	dir, err := directory(c, config.GetCwd())
	if err != nil {
		return nil, err
	}
	vars := variables(c, config.GetEnvs())
	env := make([]string, 0, len(vars))
	for name, value := range vars {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return nil, fmt.Errorf("variable %q: a name must not be empty or hold '=', and neither name nor value may hold NUL", name)
		}
		env = append(env, name+"="+value)
	}
	name := config.GetCmd()
	if name == "/bin/bash" && !executable(name) {
		name = "/bin/sh" // the SDKs ask every image for bash
	}
	path, err := lookPath(name, vars["PATH"])
	if err != nil {
		return nil, err
	}
	sys := &syscall.SysProcAttr{Setsid: true}
	// An unprivileged daemon may not even set its own groups again.
	if self := os.Geteuid(); self == 0 || self != int(c.UID) {
		sys.Credential = &syscall.Credential{Uid: c.UID, Gid: c.GID, Groups: c.Groups}
	}
	return &command{path, append([]string{name}, config.GetArgs()...), syscall.ProcAttr{Dir: dir, Env: env, Sys: sys}}, nil
}

// directory picks the working directory. Only one that the request names has
// to exist: the sandbox's is created, and a user without a home gets "/".
func directory(c *caller.Caller, cwd string) (string, error) {
	dir := c.Resolve(cwd)
	var st syscall.Stat_t
	err := syscall.Stat(dir, &st)
	switch {
	case err == nil && st.Mode&syscall.S_IFMT == syscall.S_IFDIR:
		return dir, nil
	case cwd == "" && c.Defaults.WorkDir == "":
		return "/", nil
	case cwd == "":
		return dir, c.MkdirAll(dir)
	case err == nil:
		return "", fmt.Errorf("cwd '%s' is not a directory", dir)
	case errors.Is(err, syscall.ENOENT):
		return "", fmt.Errorf("cwd '%s' does not exist", dir)
	default:
		return "", fmt.Errorf("cwd '%s': %w", dir, err)
	}
}

func variables(c *caller.Caller, own map[string]string) map[string]string {
	vars := map[string]string{"HOME": c.Home, "USER": c.Name, "LOGNAME": c.Name}
	maps.Copy(vars, c.Defaults.Env)
	maps.Copy(vars, own)
	if path, ok := vars["PATH"]; ok {
		vars[savedPath] = path
	} else {
		vars["PATH"] = defaultPath
	}
	return vars
}

// lookPath searches the command's PATH; the daemon has none of its own.
func lookPath(name, search string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(search) {
		if path := filepath.Join(dir, name); filepath.IsAbs(path) && executable(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("%q is not in PATH %s", name, search)
}

func executable(path string) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Mode&0o111 != 0
}
