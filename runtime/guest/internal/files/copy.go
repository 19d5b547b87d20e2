package files

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"connectrpc.com/connect"

	"aenv/runtime/guest/internal/caller"
)

// Copy serves POST /aenv/copy, a template's COPY step.
func Copy(w http.ResponseWriter, r *http.Request) {
	accept(w, r, func(c *caller.Caller) (err error) {
		query := r.URL.Query()
		source, destination := query.Get("source"), query.Get("path")
		if source == "" || destination == "" {
			return invalid("COPY needs a source and a destination")
		}
		plan := newCopyPlan(source, destination, c.Resolve(cmp.Or(query.Get("workdir"), c.Home)))
		u := unpacker{place: plan.place}
		if u.owner, err = copyOwner(c, query.Get("owner")); err != nil {
			return err
		}
		if text := query.Get("mode"); text != "" {
			mode, err := strconv.ParseUint(text, 8, 12)
			if err != nil {
				return invalid("mode %q is not an octal number up to 7777", text)
			}
			u.mode = new(uint32(mode))
		}
		if err := u.unpack(r.Body); err != nil || u.count > 0 {
			return err
		}
		return connect.NewError(connect.CodeNotFound, fmt.Errorf("the build context has no %q", source))
	})
}

// copyOwner reads --chown, where a lone number is also the group.
func copyOwner(c *caller.Caller, spec string) (*caller.Caller, error) {
	if spec == "" {
		return c, nil
	}
	if _, err := strconv.ParseUint(spec, 10, 32); err == nil {
		spec += ":" + spec
	}
	u, err := c.Accounts.Lookup(spec)
	if err != nil {
		return nil, connect.NewError(connect.CodeUnauthenticated, err)
	}
	return &caller.Caller{User: u, Accounts: c.Accounts, Defaults: c.Defaults}, nil
}

// copyPlan maps the names of a build context to paths.
type copyPlan struct {
	literals    []string // what the source names if it is no pattern
	base        string   // the last plain directory of a pattern; empty without one
	destination string
	into        bool   // the destination is known to be a directory
	oneFile     bool   // a pattern and its destination have the same extension
	only        string // the match that took that destination
}

func newCopyPlan(source, destination, workDir string) *copyPlan {
	source = path.Clean(strings.TrimLeft(source, "/"))
	// A backslash escapes a wildcard, or is a separator from Windows.
	slashed := path.Clean(strings.ReplaceAll(source, `\`, "/"))
	p := &copyPlan{literals: []string{source, strings.ReplaceAll(source, `\`, ""), slashed}, destination: filepath.Clean(destination)}
	if !filepath.IsAbs(destination) {
		p.destination = filepath.Join(workDir, destination)
	}
	info, err := os.Stat(p.destination)
	last := destination[strings.LastIndexByte(destination, '/')+1:]
	p.into = last == "" || last == "." || last == ".." || err == nil && info.IsDir()
	if i := strings.IndexAny(slashed, "*?[{"); i >= 0 {
		p.base = path.Dir(slashed[:i] + "x")
		ext := path.Ext(last)
		p.oneFile = !p.into && ext != "" && ext != last && ext == path.Ext(source)
	}
	return p
}

func (p *copyPlan) place(name string, isDir bool) (string, error) {
	for _, literal := range p.literals {
		switch rest, ok := below(literal, name); {
		case !ok:
		case rest != "." || isDir:
			return filepath.Join(p.destination, rest), nil
		case p.into:
			return filepath.Join(p.destination, path.Base(name)), nil
		default:
			return p.destination, nil
		}
	}
	rest, ok := below(p.base, name)
	switch {
	case !ok || rest == "." && !isDir:
		return "", nil
	case p.only != "" && p.only != name:
		return "", invalid("both %q and %q match, so the destination must be a directory and end with /", p.only, name)
	case p.oneFile && !isDir:
		p.only = name
		return p.destination, nil
	}
	p.oneFile = false
	return filepath.Join(p.destination, rest), nil
}

// below returns name relative to dir, if it is dir or lies in it.
func below(dir, name string) (rest string, ok bool) {
	switch dir {
	case name:
		return ".", true
	case ".":
		return name, true
	}
	return strings.CutPrefix(name, dir+"/")
}
