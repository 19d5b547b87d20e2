package account

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
)

const firstID = 1000

// ErrName marks a name that no new account may have.
var ErrName = errors.New("a new user's name has 1 to 32 letters, digits, '_', '.' and '-', and starts with a letter or '_'")

var editing sync.Mutex

// Add makes sure of an account in the tree that holds etc, as useradd would,
// and of its home if that is in /home. A number is never made an account.
func Add(etc, name string, sudo bool) error {
	editing.Lock()
	defer editing.Unlock()
	db, err := Load(etc)
	if err != nil {
		return err
	}
	homes := filepath.Join(filepath.Dir(etc), "home")
	u, ok := db.user(name)
	if !ok {
		if u, err = db.create(etc, name, filepath.Join(homes, name)); err != nil {
			return err
		}
	}
	if filepath.Dir(u.Home) == homes {
		if err := makeHome(u, etc+"/skel"); err != nil {
			return err
		}
	}
	if sudo && u.UID != 0 {
		return grantSudo(etc, u)
	}
	return nil
}

// create writes passwd last, so that a second call completes a failed one.
func (db *Database) create(etc, name, home string) (*User, error) {
	if !plainName(strings.ToLower(name)) {
		return nil, fmt.Errorf("%w, unlike %q", ErrName, name)
	}
	if db.passwd.find(nameField, name) != nil {
		return nil, fmt.Errorf("the line of %s in %s/passwd is damaged", name, etc)
	}
	u := &User{Name: name, UID: db.passwd.freeID(firstID), Home: home}
	u.GID = db.group.freeID(u.UID)
	if row := db.group.find(nameField, name); row != nil {
		var ok bool
		if u.GID, ok = parseID(row[idField]); !ok {
			return nil, fmt.Errorf("the line of %s in %s/group is damaged", name, etc)
		}
	}
	password, shell := "x", "/bin/bash"
	if !exists(etc + "/shadow") {
		password = "*"
	}
	if !exists(shell) {
		shell = "/bin/sh"
	}
	for _, file := range []struct {
		name     string
		optional bool
		lines    []string
	}{
		{"group", false, []string{"root:x:0:", fmt.Sprintf("%s:x:%d:", name, u.GID)}},
		{"gshadow", true, []string{name + ":!::"}},
		{"shadow", true, []string{name + ":!::0:99999:7:::"}},
		{"passwd", false, []string{"root:" + password + ":0:0:root:/root:" + shell, fmt.Sprintf("%s:%s:%d:%d::%s:%s", name, password, u.UID, u.GID, home, shell)}},
	} {
		path := filepath.Join(etc, file.name)
		if file.optional && !exists(path) {
			continue
		}
		if err := edit(path, 0o644, func(t table) table { return t.with(file.lines...) }); err != nil {
			return nil, err
		}
	}
	return u, nil
}

// plainName tells whether name means only itself in passwd and in sudoers.
func plainName(name string) bool {
	const first = "abcdefghijklmnopqrstuvwxyz_"
	return name != "" && len(name) <= 32 && strings.Contains(first, name[:1]) && strings.Trim(name, first+"0123456789.-") == ""
}

func (t table) freeID(id uint32) uint32 {
	for t.find(idField, formatID(id)) != nil {
		id++
	}
	return id
}

// with adds those lines whose names t lacks.
func (t table) with(lines ...string) table {
	for _, line := range lines {
		if name, _, _ := strings.Cut(line, ":"); t.find(nameField, name) == nil {
			t = t.append(line)
		}
	}
	return t
}

func (t table) append(line string) table {
	if t != "" && !strings.HasSuffix(string(t), "\n") {
		t += "\n"
	}
	return t + table(line) + "\n"
}

// withMember adds user to the first of the groups that t has.
func (t table) withMember(user string, groups ...string) table {
	lines := strings.Split(string(t), "\n")
	for _, group := range groups {
		for i, line := range lines {
			row := strings.Split(line, ":")
			if len(row) <= membersField || row[nameField] != group {
				continue
			}
			if !slices.Contains(strings.Split(row[membersField], ","), user) {
				row[membersField] = strings.TrimPrefix(row[membersField]+","+user, ",")
			}
			lines[i] = strings.Join(row, ":")
			return table(strings.Join(lines, "\n"))
		}
	}
	return t
}

// edit replaces a file atomically, keeping its mode and owner. A new one gets mode.
func edit(path string, mode fs.FileMode, change func(table) table) error {
	old, err := readTable(path)
	if err != nil {
		return err
	}
	changed := change(old)
	if changed == old {
		return nil
	}
	uid, gid := -1, -1
	if info, err := os.Stat(path); err == nil {
		st := info.Sys().(*syscall.Stat_t)
		mode, uid, gid = info.Mode().Perm(), int(st.Uid), int(st.Gid)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	temp := path + ".aenv"
	defer os.Remove(temp)
	if err := os.WriteFile(temp, []byte(changed), 0o600); err != nil {
		return err
	}
	if err := errors.Join(os.Chown(temp, uid, gid), os.Chmod(temp, mode)); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

// makeHome fills a home that is missing from skel.
func makeHome(u *User, skel string) error {
	if _, err := os.Lstat(u.Home); err == nil {
		return nil
	}
	if err := os.MkdirAll(u.Home, 0o755); err != nil {
		return err
	}
	if exists(skel + "/.") {
		if err := os.CopyFS(u.Home, os.DirFS(skel)); err != nil {
			return err
		}
	}
	return filepath.WalkDir(u.Home, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, int(u.UID), int(u.GID))
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
