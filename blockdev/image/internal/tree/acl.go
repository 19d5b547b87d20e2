package tree

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
)

// The attributes that hold POSIX ACLs.
const (
	AccessACL  = "system.posix_acl_access"
	DefaultACL = "system.posix_acl_default"
)

// The tags of ACL entries, in the order that Linux requires.
const (
	ACLOwner = 1 << iota
	ACLUser
	ACLOwningGroup
	ACLGroup
	ACLMask
	ACLOther
)

const aclVersion = "\x02\x00\x00\x00"

// ACLEntry grants Perm to those whom Tag and, for ACLUser and ACLGroup, ID select.
type ACLEntry struct {
	Tag, Perm uint16
	ID        uint32
}

var errACL = errors.New("malformed ACL")

// ParseACL decodes the value of an ACL attribute, and refuses what Linux would.
func ParseACL(value string) ([]ACLEntry, error) {
	body, ok := strings.CutPrefix(value, aclVersion)
	if value != "" && (!ok || len(body)%8 != 0) {
		return nil, errACL
	}
	acl := make([]ACLEntry, len(body)/8)
	if _, err := binary.Decode([]byte(body), binary.LittleEndian, acl); err != nil {
		return nil, err
	}
	const named, required = ACLUser | ACLGroup, ACLOwner | ACLOwningGroup | ACLOther
	var seen, last uint16
	for _, e := range acl {
		known := e.Tag != 0 && e.Tag <= ACLOther && e.Tag&(e.Tag-1) == 0
		isNamed := e.Tag&named != 0
		if !known || e.Perm > 7 || e.Tag < last || e.Tag == last && !isNamed || isNamed && e.ID == math.MaxUint32 {
			return nil, errACL
		}
		seen, last = seen|e.Tag, e.Tag
	}
	if seen != 0 && (seen&required != required || seen&named != 0 && seen&ACLMask == 0) {
		return nil, errACL
	}
	return acl, nil
}

// textACLs maps the PAX records of `tar --acls` to attributes.
var textACLs = map[string]string{"SCHILY.acl.access": AccessACL, "SCHILY.acl.default": DefaultACL}

var textTags = map[string]uint16{"user": ACLOwner, "group": ACLOwningGroup, "mask": ACLMask, "other": ACLOther}

// parseTextACL turns entries of the form tag:who:perm[:id] into an attribute's
// value. It fails if an account has no number, as its name means nothing here.
func parseTextACL(text string) (string, bool) {
	var acl []ACLEntry
	for _, line := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		line, _, _ = strings.Cut(line, "#")
		f := strings.Split(strings.TrimSpace(line), ":")
		if len(f) < 3 || len(f[2]) != 3 || textTags[f[0]] == 0 {
			return "", false
		}
		e := ACLEntry{Tag: textTags[f[0]], ID: math.MaxUint32}
		for i := range 3 {
			if f[2][i] != '-' {
				e.Perm |= 4 >> i
			}
		}
		if who := f[1]; who != "" {
			if len(f) > 3 {
				who = f[3]
			}
			id, err := strconv.ParseUint(who, 10, 32)
			if err != nil || e.Tag >= ACLMask {
				return "", false
			}
			e.Tag, e.ID = e.Tag<<1, uint32(id)
		}
		acl = append(acl, e)
	}
	slices.SortFunc(acl, func(a, b ACLEntry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	value, err := binary.Append([]byte(aclVersion), binary.LittleEndian, acl)
	return string(value), err == nil && len(acl) > 0
}
