// Package sudo stands in for sudo in an image without it. It runs set-user-ID,
// and serves only root and the accounts that the daemon has made sudoers.
package sudo

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"aenv/runtime/guest/internal/account"
	"aenv/runtime/guest/internal/tools"
)

// Run replaces this process with the command in args, if there is one.
func Run(args []string) error {
	o, err := parse(args)
	if err != nil {
		return err
	}
	db, err := account.Load("/etc")
	if err != nil {
		return err
	}
	from, err := db.Lookup(strconv.Itoa(os.Getuid()))
	if err != nil {
		return err
	}
	if !account.MaySudo("/etc", from) {
		return fmt.Errorf("%s is not in the sudoers file", from.Name)
	}
	if len(o.command) == 0 && !o.login && !o.shell {
		return nil
	}
	if o.user == "" && o.group != "" {
		o.user = from.Name
	}
	to, err := db.Lookup(cmp.Or(o.user, "root") + ":" + o.group)
	if err != nil {
		return err
	}
	if err := become(to); err != nil {
		return fmt.Errorf("become %s: %w", to.Name, err)
	}
	return o.exec(to, o.variables(from, to))
}

func become(u *account.User) error {
	groups := make([]int, len(u.Groups))
	for i, gid := range u.Groups {
		groups[i] = int(gid)
	}
	if err := syscall.Setgroups(groups); err != nil {
		return err
	}
	if err := syscall.Setresgid(int(u.GID), int(u.GID), int(u.GID)); err != nil {
		return err
	}
	return syscall.Setresuid(int(u.UID), int(u.UID), int(u.UID))
}

// variables keeps the caller's PATH, which is where an image puts its programs,
// and adds the system's directories that a login shell took from it.
func (o *options) variables(from, to *account.User) map[string]string {
	vars := map[string]string{}
	for _, pair := range os.Environ() {
		name, value, _ := strings.Cut(pair, "=")
		if o.keepEnv || slices.Contains(o.keep, name) || strings.HasPrefix(name, "LC_") ||
			slices.Contains([]string{"AENV_PATH", "COLORTERM", "DISPLAY", "LANG", "LANGUAGE", "TERM", "TZ"}, name) {
			vars[name] = value
		}
	}
	search := strings.FieldsFunc(os.Getenv("PATH"), func(r rune) bool { return r == ':' })
	for dir := range strings.SplitSeq(tools.DefaultPath, ":") {
		if !slices.Contains(search, dir) {
			search = append(search, dir)
		}
	}
	vars["PATH"] = strings.Join(search, ":")
	vars["HOME"], vars["USER"], vars["LOGNAME"] = to.Home, to.Name, to.Name
	vars["SUDO_USER"], vars["SUDO_UID"], vars["SUDO_GID"] = from.Name, fmt.Sprint(from.UID), fmt.Sprint(from.GID)
	vars["SUDO_COMMAND"] = fmt.Sprintf("%.4096s", strings.Join(o.command, " "))
	for _, pair := range o.env {
		name, value, _ := strings.Cut(pair, "=")
		vars[name] = value
	}
	return vars
}

func (o *options) exec(as *account.User, vars map[string]string) error {
	argv := o.command
	if o.login || o.shell {
		shell, err := tools.Shell("/bin/bash", vars["PATH"])
		if err != nil {
			return err
		}
		argv = []string{shell}
		if o.login {
			argv = append(argv, "-l")
			_ = os.Chdir(as.Home) // as with sudo, a missing home is no reason to stop
		}
		if len(o.command) > 0 {
			argv = append(argv, "-c", script(o.command))
		}
	}
	path, err := tools.Find(argv[0], vars["PATH"])
	if err != nil {
		return fmt.Errorf("%s: command not found", argv[0])
	}
	var env []string
	for name, value := range vars {
		env = append(env, name+"="+value)
	}
	err = syscall.Exec(path, argv, env)
	if shell, missing := tools.Shell("/bin/sh", vars["PATH"]); err == syscall.ENOEXEC && missing == nil { //nolint:errorlint // a bare errno
		err = syscall.Exec(shell, append([]string{shell, path}, argv[1:]...), env)
	}
	return fmt.Errorf("%s: %w", argv[0], err)
}

// script joins words for a shell as sudo does: only '$' keeps its meaning.
func script(words []string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "`", "\\`", "$(", `\$(`).Replace(word) + `"`
	}
	return strings.Join(quoted, " ")
}
