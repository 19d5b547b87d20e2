package client

import (
	"context"
	"iter"
	"net/http"
	"strconv"
	"time"

	"aenv/server/api"
)

// Weigh is Get with the sandbox's Usage and Host.
func (c *Client) Weigh(ctx context.Context, id string) (api.SandboxInfo, error) {
	return call[api.SandboxInfo](ctx, c, http.MethodGet, sandboxPath(id)+"?usage=true", nil)
}

// DeleteAll deletes the sandboxes that have all of some metadata, which must not be empty.
func (c *Client) DeleteAll(ctx context.Context, metadata map[string]string) (api.Bulk, error) {
	return call[api.Bulk](ctx, c, http.MethodDelete, "/sandboxes?"+matching(metadata).Encode(), nil)
}

// PauseAll likewise pauses those that run.
func (c *Client) PauseAll(ctx context.Context, metadata map[string]string, in api.Pause) (api.Bulk, error) {
	return call[api.Bulk](ctx, c, http.MethodPost, "/sandboxes/pause?"+matching(metadata).Encode(), in)
}

// DeleteSnapshots likewise deletes snapshots.
func (c *Client) DeleteSnapshots(ctx context.Context, metadata map[string]string) (api.Bulk, error) {
	return call[api.Bulk](ctx, c, http.MethodDelete, "/snapshots?"+matching(metadata).Encode(), nil)
}

// DeleteEndings likewise forgets endings, and with them their usage.
func (c *Client) DeleteEndings(ctx context.Context, metadata map[string]string) (api.Bulk, error) {
	return call[api.Bulk](ctx, c, http.MethodDelete, "/endings?"+matching(metadata).Encode(), nil)
}

// SnapshotWith is Snapshot with metadata of the snapshot's own.
func (c *Client) SnapshotWith(ctx context.Context, id string, in api.NewSnapshotWith) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c, http.MethodPost, sandboxPath(id)+"/snapshots", in)
}

// SnapshotsWith is Snapshots for those that have all of some metadata.
func (c *Client) SnapshotsWith(ctx context.Context, sandboxID, name string, metadata map[string]string) iter.Seq2[api.Snapshot, error] {
	return func(yield func(api.Snapshot, error) bool) {
		for s, err := range pages[api.Snapshot](ctx, c, "/snapshots", matching(metadata, "sandboxID", sandboxID, "name", name)) {
			if (err != nil || api.Matches(s.Metadata, metadata)) && !yield(s, err) { // an older node ignores the filter
				return
			}
		}
	}
}

// EndingFilter narrows a list of endings. Empty fields match everything.
type EndingFilter struct {
	Metadata       map[string]string
	Reason         string
	Infrastructure *bool
	EndedAfter     time.Time
}

// Endings yields those that match, latest first. An error ends it.
func (c *Client) Endings(ctx context.Context, f EndingFilter) iter.Seq2[api.Ending, error] {
	query := matching(f.Metadata, "reason", f.Reason)
	if f.Infrastructure != nil {
		query.Set("infrastructure", strconv.FormatBool(*f.Infrastructure))
	}
	if !f.EndedAfter.IsZero() {
		query.Set("endedAfter", f.EndedAfter.Format(time.RFC3339Nano))
	}
	return pages[api.Ending](ctx, c, "/endings", query)
}

// Usage adds up what the sandboxes with some metadata have used, by their values for a key. Both may be empty.
func (c *Client) Usage(ctx context.Context, metadata map[string]string, by string) (api.UsageReport, error) {
	return call[api.UsageReport](ctx, c, http.MethodGet, "/usage?"+matching(metadata, "by", by).Encode(), nil)
}

// InProgress lists the templates that any node is building, importing or booting.
func (c *Client) InProgress(ctx context.Context) ([]api.Template, error) {
	return call[[]api.Template](ctx, c, http.MethodGet, "/builds", nil)
}
