package repo

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Each part of a name becomes two directories: its first three characters, which
// spread random IDs out, and the part itself. The last one ends in "!" and holds
// the generations, numbered downwards so that a listing starts with the newest.
// A capital is "=" and its small letter, for file systems that ignore case.
//
//	Team/base:v1, generation 2  ->  names/=te/=team/bas/base:v1!/fffffffffffffffd
const (
	namesDir     = "names/"
	maxName      = 250 // characters, a capital counting as two
	maxNameParts = 16
)

// canonicalName drops the implicit tag: "a:default" is another spelling of "a".
func canonicalName(name string) string {
	for strings.HasSuffix(name, ":default") {
		name = strings.TrimSuffix(name, ":default")
	}
	return name
}

var namePart = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.:@+-]*$`)

// CheckName returns an ErrInvalid that says why a name cannot be used, or nil.
func CheckName(name string) error {
	name = canonicalName(name)
	parts := strings.Split(name, "/")
	switch {
	case name == "":
		return errorf(ErrInvalid, "the name is empty")
	case len(escapeName(name)) > maxName:
		return errorf(ErrInvalid, "name %.40q… is too long: the limit is %d characters, a capital counting as two", name, maxName)
	case len(parts) > maxNameParts:
		return errorf(ErrInvalid, "name %q has more than %d parts", name, maxNameParts)
	case strings.HasPrefix(name, digestPrefix):
		return errorf(ErrInvalid, "name %q would be taken for a digest", name)
	}
	for _, part := range parts {
		if !namePart.MatchString(part) {
			return errorf(ErrInvalid, "invalid name %q: each part between slashes must start with a letter, a digit or _, and may go on with those and . : @ + -", name)
		}
	}
	return nil
}

func escapeName(name string) string {
	var out strings.Builder
	for _, c := range []byte(name) {
		if 'A' <= c && c <= 'Z' {
			out.WriteByte('=')
			c += 'a' - 'A'
		}
		out.WriteByte(c)
	}
	return out.String()
}

var escapedCapital = regexp.MustCompile(`=[a-z]`)

func unescapeName(escaped string) string {
	return escapedCapital.ReplaceAllStringFunc(escaped, func(pair string) string { return strings.ToUpper(pair[1:]) })
}

// namePath returns the directories of a name, without the closing "!".
func namePath(name string) string {
	parts := strings.Split(escapeName(name), "/")
	for i, part := range parts {
		parts[i] = part[:min(3, len(part))] + "/" + part
	}
	return namesDir + strings.Join(parts, "/")
}

// namePrefixKey returns what the keys of all names with that prefix start with.
func namePrefixKey(prefix string) string {
	path := namePath(prefix)
	cut := strings.LastIndexByte(path, '/')
	if len(path)-cut-1 < 3 {
		return path[:cut]
	}
	return path
}

func nameDir(name string) string { return namePath(canonicalName(name)) + "!/" }

func nameKey(name string, generation uint64) string {
	return fmt.Sprintf("%s%016x", nameDir(name), ^generation)
}

// parseNameKey undoes nameKey, and refuses any key that it did not make.
func parseNameKey(key string) (name string, generation uint64, ok bool) {
	path, number, _ := strings.Cut(strings.TrimPrefix(key, namesDir), "!/")
	inverse, err := strconv.ParseUint(number, 16, 64)
	if err != nil {
		return "", 0, false
	}
	var parts []string
	for i, part := range strings.Split(path, "/") {
		if i%2 == 1 {
			parts = append(parts, unescapeName(part))
		}
	}
	name = strings.Join(parts, "/")
	return name, ^inverse, CheckName(name) == nil && nameKey(name, ^inverse) == key
}
