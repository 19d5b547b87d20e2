// Package account reads a guest's users and groups. Commands change them at
// any time, so nothing is cached.
package account

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// maxFile is how much of passwd and of group is read.
const maxFile = 16 << 20

// User is an identity to act as.
type User struct {
	Name     string
	UID, GID uint32
	Groups   []uint32 // includes GID
	Home     string
}

// Database is the passwd and group files at one moment.
type Database struct {
	passwd, group table
}

// Load reads the files in etc. A missing one counts as empty.
func Load(etc string) (*Database, error) {
	passwd, err := readTable(etc + "/passwd")
	if err != nil {
		return nil, err
	}
	group, err := readTable(etc + "/group")
	if err != nil {
		return nil, err
	}
	return &Database{passwd, group}, nil
}

// Lookup resolves USER or USER:GROUP, each a name or a number. As in Docker, a
// number needs no account, and then has group 0 and the home "/". The empty
// string is "user" if that account exists, else root.
func (db *Database) Lookup(spec string) (*User, error) {
	name, group, _ := strings.Cut(spec, ":")
	if name == "" {
		if name = "user"; db.passwd.find(nameField, name) == nil {
			name = "root"
		}
	}
	u, ok := db.user(name)
	if !ok {
		return nil, fmt.Errorf("invalid username: %q: no such account", name)
	}
	if group != "" {
		if row := db.group.find(nameField, group); row != nil {
			group = row[idField]
		}
		if u.GID, ok = parseID(group); !ok {
			return nil, fmt.Errorf("invalid username: %q: no such group", spec)
		}
	}
	u.Groups = []uint32{u.GID}
	for line := range strings.SplitSeq(string(db.group), "\n") {
		if !strings.Contains(line, u.Name) {
			continue
		}
		if row := strings.Split(line, ":"); len(row) > membersField && slices.Contains(strings.Split(row[membersField], ","), u.Name) {
			if gid, ok := parseID(row[idField]); ok && gid != u.GID {
				u.Groups = append(u.Groups, gid)
			}
		}
	}
	return u, nil
}

func (db *Database) user(name string) (*User, bool) {
	row := db.passwd.find(nameField, name)
	uid, numeric := uint32(0), false
	if row == nil {
		if uid, numeric = parseID(name); numeric {
			row = db.passwd.find(idField, formatID(uid))
		}
	}
	switch {
	case len(row) > homeField:
		uid, uidOK := parseID(row[idField])
		gid, gidOK := parseID(row[gidField])
		u := &User{Name: row[nameField], UID: uid, GID: gid, Home: row[homeField]}
		if !strings.HasPrefix(u.Home, "/") {
			u.Home = "/"
		}
		return u, uidOK && gidOK
	case name == "root":
		return &User{Name: name, Home: "/root"}, true
	default:
		return &User{Name: name, UID: uid, Home: "/"}, numeric
	}
}

// UserName returns the name of uid, or else its number.
func (db *Database) UserName(uid uint32) string { return db.passwd.name(uid) }

// GroupName returns the name of gid, or else its number.
func (db *Database) GroupName(gid uint32) string { return db.group.name(gid) }

// table is lines of fields between colons.
type table string

const (
	nameField    = 0
	idField      = 2
	gidField     = 3 // in passwd
	membersField = 3 // in group
	homeField    = 5
)

// readTable uses bare system calls because every command waits for it.
func readTable(path string) (table, error) {
	fd, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_CLOEXEC|syscall.O_NONBLOCK, 0)
	if errors.Is(err, syscall.ENOENT) {
		return "", nil
	}
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer syscall.Close(fd)
	for buf := make([]byte, 0, 2048); len(buf) < maxFile; buf = slices.Grow(buf, 1) {
		n, err := syscall.Read(fd, buf[len(buf):cap(buf)])
		if err != nil {
			return "", &fs.PathError{Op: "read", Path: path, Err: err}
		}
		if n == 0 {
			return table(buf), nil
		}
		buf = buf[:len(buf)+n]
	}
	return "", fmt.Errorf("%s exceeds %d MiB", path, maxFile>>20)
}

func (t table) find(field int, value string) []string {
	for line := range strings.SplitSeq(string(t), "\n") {
		if !strings.Contains(line, value) {
			continue
		}
		if row := strings.Split(line, ":"); len(row) > idField && row[field] == value {
			return row
		}
	}
	return nil
}

func (t table) name(id uint32) string {
	if row := t.find(idField, formatID(id)); row != nil {
		return row[nameField]
	}
	return formatID(id)
}

// parseID refuses the highest number, which system calls read as "no change".
func parseID(s string) (uint32, bool) {
	id, err := strconv.ParseUint(s, 10, 32)
	return uint32(id), err == nil && id != math.MaxUint32
}

func formatID(id uint32) string { return strconv.FormatUint(uint64(id), 10) }
