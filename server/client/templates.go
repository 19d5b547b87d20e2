package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"aenv/internal/wait"
	"aenv/server/api"
)

// buildPoll is how often a build with nothing new in its log is asked again.
const buildPoll = 200 * time.Millisecond

func templatePath(name string) string { return "/templates/" + url.PathEscape(name) }

func buildPath(template, buildID string) string {
	return templatePath(template) + "/builds/" + url.PathEscape(buildID)
}

// Templates lists every template. Snapshots are not among them.
func (c *Client) Templates(ctx context.Context) ([]api.Template, error) {
	all := []api.Template{}
	for t, err := range pages[api.Template](ctx, c, "/v2/templates", nil) {
		if err != nil {
			return nil, err
		}
		all = append(all, t)
	}
	return all, nil
}

// Template describes a template.
func (c *Client) Template(ctx context.Context, name string) (api.Template, error) {
	return call[api.Template](ctx, c, http.MethodGet, "/v2"+templatePath(name), nil)
}

// Images yields every tag, snapshot and image, by name. An error ends it.
func (c *Client) Images(ctx context.Context) iter.Seq2[api.Image, error] {
	return pages[api.Image](ctx, c, "/images", nil)
}

// Image describes what a name stands for on the node. It pulls nothing.
func (c *Client) Image(ctx context.Context, name string) (api.Image, error) {
	return call[api.Image](ctx, c, http.MethodGet, "/images/"+url.PathEscape(name), nil)
}

// HasTemplate reports whether a sandbox or a build can start from NAME or NAME:TAG.
func (c *Client) HasTemplate(ctx context.Context, name string) (bool, error) {
	if !strings.Contains(path.Base(name), ":") {
		name += ":" + api.DefaultTag // without it any tag would do
	}
	err := c.do(ctx, http.MethodGet, "/templates/aliases/"+url.PathEscape(name), nil)
	if failure, ok := errors.AsType[*api.Error](err); ok && failure.Code == http.StatusNotFound {
		return false, nil
	}
	return err == nil, err
}

// UpdateTemplate changes a template's settings.
func (c *Client) UpdateTemplate(ctx context.Context, name string, in api.TemplateUpdate) error {
	return c.do(ctx, http.MethodPatch, "/v2"+templatePath(name), in)
}

// DeleteTemplate removes a template with its tags and builds. Given NAME:TAG,
// as a snapshot's ID is, it removes that tag alone.
func (c *Client) DeleteTemplate(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, templatePath(name), nil)
}

// Tags lists a template's tags.
func (c *Client) Tags(ctx context.Context, template string) ([]api.Tag, error) {
	return call[[]api.Tag](ctx, c, http.MethodGet, templatePath(template)+"/tags", nil)
}

// AssignTags points tags at a build.
func (c *Client) AssignTags(ctx context.Context, in api.NewTags) (api.AssignedTags, error) {
	return call[api.AssignedTags](ctx, c, http.MethodPost, "/templates/tags", in)
}

// RemoveTags removes tags of a template.
func (c *Client) RemoveTags(ctx context.Context, in api.RemoveTags) error {
	return c.do(ctx, http.MethodDelete, "/templates/tags", in)
}

// Builds lists a template's latest 100 builds, newest first.
func (c *Client) Builds(ctx context.Context, template string) ([]api.Build, error) {
	return call[[]api.Build](ctx, c, http.MethodGet, templatePath(template)+"/builds", nil)
}

// CreateBuild begins a build. Upload the files of its COPY steps, then call StartBuild.
func (c *Client) CreateBuild(ctx context.Context, in api.NewBuild) (api.CreatedBuild, error) {
	return call[api.CreatedBuild](ctx, c, http.MethodPost, "/v3/templates", in)
}

// FindUpload says whether the node has the files of a step, and where to send them.
func (c *Client) FindUpload(ctx context.Context, template, filesHash string) (api.Upload, error) {
	return call[api.Upload](ctx, c, http.MethodGet, templatePath(template)+"/files/"+url.PathEscape(filesHash), nil)
}

// Upload streams a tar of so many bytes, or of -1 if that is not known.
func (c *Client) Upload(ctx context.Context, to api.Upload, tar io.Reader, size int64) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, to.URL, io.NopCloser(tar))
	if err != nil {
		return err
	}
	req.ContentLength = size
	resp, err := c.http.Transport.RoundTrip(req) // whose errors leave the signed URL out
	if err != nil {
		return fmt.Errorf("upload: %w", err)
	}
	defer resp.Body.Close()
	return refusal("upload", resp)
}

// ContextPaths says what a build of a Dockerfile will read of its context.
func (c *Client) ContextPaths(ctx context.Context, template, buildID string, in api.Recipe) ([]string, error) {
	answer, err := call[api.ContextPaths](ctx, c, http.MethodPost, "/v2"+buildPath(template, buildID)+"/context", in)
	return answer.Paths, err
}

// StartBuild gives a build its recipe, and returns while it runs.
func (c *Client) StartBuild(ctx context.Context, template, buildID string, in api.Recipe) error {
	return c.do(ctx, http.MethodPost, "/v2"+buildPath(template, buildID), in)
}

// BuildStatus returns a build's state, and up to 100 lines of its log from offset on.
func (c *Client) BuildStatus(ctx context.Context, template, buildID string, offset int) (api.BuildStatus, error) {
	return call[api.BuildStatus](ctx, c, http.MethodGet, fmt.Sprint(buildPath(template, buildID), "/status?logsOffset=", offset), nil)
}

// WaitBuild follows a build to its end, and gives each line of its log to show,
// unless that is nil. If the build fails, the error is an *api.BuildFailure.
func (c *Client) WaitBuild(ctx context.Context, template, buildID string, show func(api.BuildLogEntry)) error {
	for offset := 0; ; {
		status, err := c.BuildStatus(ctx, template, buildID, offset)
		if err != nil {
			return err
		}
		for _, entry := range status.LogEntries {
			if offset++; show != nil {
				show(entry)
			}
		}
		switch {
		case len(status.LogEntries) > 0:
			continue
		case status.Status == api.BuildReady:
			return nil
		case status.Reason != nil:
			return status.Reason
		case status.Status == api.BuildError:
			return &api.BuildFailure{Message: "the build failed"}
		case !wait.For(ctx, buildPoll):
			return ctx.Err()
		}
	}
}
