package rest

import (
	"net/http"
	"time"

	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/sandbox"
	"aenv/server/internal/template"
)

func (s *Service) snapshot(r *http.Request) (reply, error) {
	body, err := decode[api.NewSnapshot](r)
	c := checker{err}
	retention := time.Duration(c.number("retentionSeconds", body.Retention, 0, 1, maxSeconds)) * time.Second
	if c.err != nil {
		return reply{}, c.err
	}
	options := sandbox.SnapshotOptions{Name: body.Name, Retention: retention, DiskOnly: isFalse(body.Memory)}
	ref, err := s.Sandboxes.Snapshot(r.Context(), pathID(r), options)
	return reply{status: http.StatusCreated, timing: s.Sandboxes.Timing(pathID(r)), body: snapshotOf(ref)}, err
}

func snapshotOf(ref repo.Ref) api.Snapshot {
	id := template.SnapshotID(ref.Name)
	return api.Snapshot{SnapshotID: id, Names: []string{id}, ExpiresAt: ref.Expires, Flushed: template.Flushed(ref)}
}

func (s *Service) listSnapshots(r *http.Request) (reply, error) {
	query := r.URL.Query()
	limit, err := ParseLimit(query)
	if err != nil {
		return reply{}, err
	}
	filter := template.SnapshotFilter{SandboxID: query.Get("sandboxID"), Name: query.Get("name"), After: query.Get("nextToken")}
	refs, next, err := s.Templates.Snapshots(r.Context(), filter, limit)
	snapshots := make([]api.Snapshot, len(refs))
	for i, ref := range refs {
		snapshots[i] = snapshotOf(ref)
	}
	return reply{status: http.StatusOK, body: snapshots, nextToken: next}, err
}
