package client

import (
	"context"
	"io"
	"iter"
	"net/http"
	"net/url"
	"strconv"

	"aenv/server/api"
)

func snapshotPath(id string) string { return "/snapshots/" + url.PathEscape(id) }

// Scope says which files of a snapshot are meant. Its zero value is all of the root disk.
type Scope struct {
	Disk string // such as "drive1"
	Path string // a directory or a file
	// Shallow leaves out what subdirectories hold.
	Shallow bool
	// GitIgnore leaves out what git would ignore.
	GitIgnore bool
}

func (s Scope) query() url.Values {
	return given("disk", s.Disk, "path", s.Path, "shallow", strconv.FormatBool(s.Shallow), "gitignore", strconv.FormatBool(s.GitIgnore))
}

// Files yields the files of a snapshot, a template or a checkpoint, page by page. An error ends it.
func (c *Client) Files(ctx context.Context, snapshotID string, scope Scope) iter.Seq2[api.FileList, error] {
	return wholePages[api.FileList](ctx, c, snapshotPath(snapshotID)+"/files", scope.query())
}

// Diff yields the changes from one snapshot to another, page by page. An error ends it.
func (c *Client) Diff(ctx context.Context, from, to string, scope Scope, patches bool) iter.Seq2[api.FileDiff, error] {
	query := scope.query()
	query.Set("from", from)
	query.Set("patch", strconv.FormatBool(patches))
	return wholePages[api.FileDiff](ctx, c, snapshotPath(to)+"/diff", query)
}

// ReadFile copies the file at scope.Path to w, and reports whether the guest had flushed its files.
func (c *Client) ReadFile(ctx context.Context, snapshotID string, scope Scope, w io.Writer) (flushed bool, err error) {
	resp, err := c.send(ctx, http.MethodGet, snapshotPath(snapshotID)+"/file?"+given("disk", scope.Disk, "path", scope.Path).Encode(), nil)
	if err != nil {
		return false, err
	}
	defer resp.Body.Close()
	_, err = io.Copy(w, resp.Body)
	return resp.Header.Get(api.HeaderFlushed) == "true", err
}
