package process

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"syscall"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
	"aenv/runtime/guest/internal/tools"
)

// Hostname is every guest's.
const Hostname = "sandbox"

// savedPath carries a chosen PATH past /etc/profile, which resets it.
const savedPath = "AENV_PATH"

// errNoProgram starts the message by which clients know a missing program.
var errNoProgram = errors.New("no such program")

// ProfileScript belongs first in /etc/profile.d. It restores the PATH that a
// command was given, before other scripts add to it. It also loads ~/.bashrc,
// as E2B does, for a user who has no profile to do that.
const ProfileScript = `# Written by aenv: /etc/profile has just reset the sandbox's PATH.
if [ -n "${` + savedPath + `-}" ]; then export PATH="$` + savedPath + `"; fi
if [ ! -e ~/.profile ] && [ ! -e ~/.bash_profile ] && [ -n "${BASH-}" ] && [ -z "${aenv_rc-}" ] && [ -r ~/.bashrc ]; then
  aenv_rc=1 # it may load /etc/profile in turn
  . ~/.bashrc
fi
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
	if name == "/bin/bash" || name == "/bin/sh" { // the SDKs ask every image for bash
		if name, err = tools.Shell(name, vars["PATH"]); err != nil {
			return nil, err
		}
	}
	path, err := tools.Find(name, vars["PATH"])
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNoProgram, err)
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
	vars := map[string]string{"HOME": c.Home, "USER": c.Name, "LOGNAME": c.Name, "HOSTNAME": Hostname}
	maps.Copy(vars, c.Defaults.Env)
	maps.Copy(vars, own)
	path, chosen := vars["PATH"]
	if !chosen {
		path = tools.DefaultPath
	}
	if c.Defaults.Tools != "" {
		path, chosen = path+":"+c.Defaults.Tools, true
	}
	if vars["PATH"] = path; chosen {
		vars[savedPath] = path
	}
	return vars
}
