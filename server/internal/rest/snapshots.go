package rest

import (
	"net/http"
	"time"

	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/sandbox"
	"aenv/server/internal/template"
)

func (c *call) snapshot(body api.NewSnapshot) (reply, error) {
	retention := time.Duration(c.number("retentionSeconds", body.Retention, 0, 1, maxSeconds)) * time.Second
	if c.err != nil {
		return reply{}, c.err
	}
	options := sandbox.SnapshotOptions{Name: body.Name, Retention: retention, DiskOnly: isFalse(body.Memory)}
	ref, err := c.Sandboxes.Snapshot(c.ctx, c.id, options)
	return reply{status: http.StatusCreated, timing: c.Sandboxes.Timing(c.id), body: snapshotOf(ref)}, err
}

func snapshotOf(ref repo.Ref) api.Snapshot {
	id := template.SnapshotID(ref.Name)
	return api.Snapshot{SnapshotID: id, Names: []string{id}, ExpiresAt: ref.Expires, Flushed: template.Flushed(ref)}
}

func (c *call) listSnapshots() (reply, error) {
	limit, err := ParseLimit(c.query)
	if err != nil {
		return reply{}, err
	}
	filter := template.SnapshotFilter{SandboxID: c.query.Get("sandboxID"), Name: c.query.Get("name"), After: c.query.Get("nextToken")}
	refs, next, err := c.Templates.Snapshots(c.ctx, filter, limit)
	snapshots := make([]api.Snapshot, len(refs))
	for i, ref := range refs {
		snapshots[i] = snapshotOf(ref)
	}
	return reply{status: http.StatusOK, body: snapshots, nextToken: next}, err
}
