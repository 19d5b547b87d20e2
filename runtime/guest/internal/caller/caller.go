// Package caller tells a handler on whose behalf it acts.
package caller

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"aenv/runtime/guest/internal/account"
)

// Defaults are the sandbox's settings. Once in use they are never modified.
type Defaults struct {
	Etc           string // the directory of passwd and group
	Tools         string // a directory for the end of every PATH, if any
	Env           map[string]string
	User, WorkDir string
}

// Request is what an authenticated request says of its sender.
type Request struct {
	Defaults  *Defaults
	Username  string        // empty for the default user
	Keepalive time.Duration // how long a stream may stay silent
	Lossless  bool          // a command waits for this client however long it takes no output
	Offset    int64         // how much of a command's output it has; negative if it does not say
}

type key struct{}

// With attaches r to a context.
func With(ctx context.Context, r Request) context.Context { return context.WithValue(ctx, key{}, r) }

// From returns what With attached.
func From(ctx context.Context) Request { return ctx.Value(key{}).(Request) }

// Caller is a request's user, resolved.
type Caller struct {
	*account.User
	Accounts *account.Database
	Defaults *Defaults
}

// Identify looks up the request's user. An unknown one is unauthenticated.
func Identify(ctx context.Context) (*Caller, error) {
	r := From(ctx)
	db, err := account.Load(r.Defaults.Etc)
	if err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	u, err := db.Lookup(cmp.Or(r.Username, r.Defaults.User))
	if err != nil {
		return nil, connect.NewError(connect.CodeUnauthenticated, err)
	}
	return &Caller{User: u, Accounts: db, Defaults: r.Defaults}, nil
}

// Resolve makes path absolute. Relative and ~ paths start at the user's home,
// and the empty one is the default directory.
func (c *Caller) Resolve(path string) string {
	path = cmp.Or(path, c.Defaults.WorkDir)
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	if path == "~" || strings.HasPrefix(path, "~/") {
		path = path[1:]
	}
	return filepath.Join(c.Home, path)
}

// MkdirAll creates dir and its missing parents, and gives those to the user.
func (c *Caller) MkdirAll(dir string) error {
	err := os.Mkdir(dir, 0o755)
	if errors.Is(err, fs.ErrNotExist) && dir != "/" {
		if err := c.MkdirAll(filepath.Dir(dir)); err != nil {
			return err
		}
		err = os.Mkdir(dir, 0o755)
	}
	if err == nil {
		return os.Lchown(dir, int(c.UID), int(c.GID))
	}
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return &fs.PathError{Op: "mkdir", Path: dir, Err: syscall.ENOTDIR}
	}
	return nil
}
