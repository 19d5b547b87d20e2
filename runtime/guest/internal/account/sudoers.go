package account

import (
	"errors"
	"slices"
	"strings"
)

// sudoers is read by the real sudo and by its stand-in. /etc/sudoers itself is
// never created: a package manager would ask what to do with it.
const sudoers = "/sudoers.d/aenv"

func sudoRule(u *User) string {
	who := u.Name
	if !plainName(who) {
		who = "#" + formatID(u.UID)
	}
	return who + " ALL=(ALL:ALL) NOPASSWD: ALL"
}

// MaySudo tells whether u is root, or Add has made it a sudoer.
func MaySudo(etc string, u *User) bool {
	rules, _ := readTable(etc + sudoers)
	return u.UID == 0 || rules.has(sudoRule(u))
}

func (t table) has(line string) bool { return slices.Contains(strings.Split(string(t), "\n"), line) }

func grantSudo(etc string, u *User) error {
	rule := sudoRule(u)
	grant := func(t table) table {
		if t.has(rule) {
			return t
		}
		return t.append(rule)
	}
	join := func(t table) table {
		if u.Name == formatID(u.UID) {
			return t // it has no account
		}
		return t.withMember(u.Name, "sudo", "wheel")
	}
	return errors.Join(
		edit(etc+sudoers, 0o440, grant),
		edit(etc+"/sudoers", 0o440, func(t table) table {
			if t == "" || t.includesSudoersD() {
				return t
			}
			return grant(t)
		}),
		edit(etc+"/group", 0o644, join),
		edit(etc+"/gshadow", 0o600, join),
	)
}

func (t table) includesSudoersD() bool {
	return t.has("@includedir /etc/sudoers.d") || t.has("#includedir /etc/sudoers.d")
}
