package guest

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"time"
)

const filesystemPath = "/filesystem.Filesystem/"

var errExists = errors.New("already exists")

// Entry describes a file. A link has the type and mode of its target.
type Entry struct {
	Path         string // absolute
	Size         int64
	Mode         fs.FileMode // the permissions, with ModeDir, or ModeIrregular for what is not a plain file either
	Owner, Group string
	Modified     time.Time
	IsSymlink    bool
}

// Stat describes a path. The empty one is the sandbox's working directory.
func (d *Daemon) Stat(ctx context.Context, user, path string) (Entry, error) {
	var reply struct {
		Entry struct {
			Path, Type, Owner, Group string
			Size                     int64 `json:",string"`
			Mode                     fs.FileMode
			ModifiedTime             time.Time
			IsSymlink                bool
		}
	}
	if err := d.rpc(ctx, filesystemPath+"Stat", user, object{"path": path}, &reply); err != nil {
		return Entry{}, wrap(err, "stat %s", path)
	}
	e := reply.Entry
	mode := e.Mode.Perm()
	if e.Type == "FILE_TYPE_DIRECTORY" {
		mode |= fs.ModeDir
	} else if e.Type != "FILE_TYPE_FILE" {
		mode |= fs.ModeIrregular
	}
	return Entry{e.Path, e.Size, mode, e.Owner, e.Group, e.ModifiedTime, e.IsSymlink}, nil
}

// MakeDir creates a directory and its parents. One that exists is left as it is.
func (d *Daemon) MakeDir(ctx context.Context, user, path string) error {
	err := d.rpc(ctx, filesystemPath+"MakeDir", user, object{"path": path}, nil)
	if errors.Is(err, errExists) {
		return nil
	}
	return wrap(err, "create %s", path)
}

// Upload writes a file, and creates its parents. A new file has mode 0644.
func (d *Daemon) Upload(ctx context.Context, user, path string, content io.Reader) error {
	return wrap(d.post(ctx, "/files", user, url.Values{"path": {path}}, content), "upload %s", path)
}

// Download opens a file. Only the guest decides how much there is to read.
func (d *Daemon) Download(ctx context.Context, user, path string) (io.ReadCloser, error) {
	return d.get(ctx, "/files", user, path)
}

// UploadTree unpacks a tar stream, plain or gzipped, into dir, which it creates
// if need be. Modes, links and the times of files are kept. Files are replaced;
// directories that exist are merged into, and keep their mode and owner.
func (d *Daemon) UploadTree(ctx context.Context, user, dir string, archive io.Reader) error {
	return wrap(d.post(ctx, "/aenv/tree", user, url.Values{"path": {dir}}, archive), "upload to %s", dir)
}

// DownloadTree opens a tar stream of path. A directory comes as "./" and then
// its files, directories and symbolic links, named relative to it, parents
// first. A file is one entry with its base name. Only a link that is path
// itself is followed. Whoever unpacks the stream must distrust its names.
func (d *Daemon) DownloadTree(ctx context.Context, user, path string) (io.ReadCloser, error) {
	return d.get(ctx, "/aenv/tree", user, path)
}

// Copy is a template's COPY step.
type Copy struct {
	// Source is a path in the build context: a file or link, which is copied, or
	// a directory, whose contents are. If it is a pattern, the archive must hold
	// only its matches, which keep their paths below the last plain directory.
	Source string
	// Destination is a directory if it ends in a slash, is one already, or Source
	// is a directory or a pattern; but as in Docker, "*.jar" to "app.jar" is a file.
	Destination string
	// WorkDir is where a relative Destination starts; empty for the home of User.
	WorkDir string
	// User is the step's.
	User string
	// Owner is a user for what is created; empty for User.
	Owner string
	// Mode is in octal, for every file and directory; empty to keep the archive's.
	Mode string
}

// Copy carries out step from a tar stream, plain or gzipped, whose names are
// relative to the build context. A Source that it lacks is ErrNotFound.
func (d *Daemon) Copy(ctx context.Context, step Copy, archive io.Reader) error {
	query := url.Values{"source": {step.Source}, "path": {step.Destination}, "workdir": {step.WorkDir}, "owner": {step.Owner}, "mode": {step.Mode}}
	return wrap(d.post(ctx, "/aenv/copy", step.User, query, archive), "copy %s to %s", step.Source, step.Destination)
}

// Account is a user to add.
type Account struct {
	Name string
	Sudo bool // may use sudo without a password
}

// AddUser gives the guest an account with a group of the same name, the home
// /home/NAME and the first free ID from 1000. An account that exists is kept,
// and only gains a missing home and what Sudo grants. Name may also be any
// other form of user: a group after a colon is ignored, and a number without
// an account is left without one.
func (d *Daemon) AddUser(ctx context.Context, account Account) error {
	query := url.Values{"name": {account.Name}}
	if account.Sudo {
		query.Set("sudo", "true")
	}
	return wrap(d.post(ctx, "/aenv/users", "root", query, nil), "add user %q", account.Name)
}

// post leaves body open, which net/http would not.
func (d *Daemon) post(ctx context.Context, route, user string, query url.Values, body io.Reader) error {
	if _, closes := body.(io.Closer); closes {
		body = io.NopCloser(body)
	}
	header := http.Header{"Content-Type": {"application/octet-stream"}}
	return d.do(ctx, request{method: http.MethodPost, path: route, query: query, header: header, user: user, body: body}, nil)
}

func (d *Daemon) get(ctx context.Context, route, user, path string) (io.ReadCloser, error) {
	body, err := d.open(ctx, request{method: http.MethodGet, path: route, query: url.Values{"path": {path}}, user: user})
	return body, wrap(err, "download %s", path)
}
