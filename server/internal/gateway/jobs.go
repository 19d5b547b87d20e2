package gateway

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"time"

	"aenv/internal/cluster"
	"aenv/server/api"
	"aenv/server/internal/rest"
)

// bulkTime is how long a node has to pause or delete all that matches.
const bulkTime = 30 * time.Minute

// bulk counts a node that does not answer, or may yet come back, as one failure.
func (g *Gateway) bulk(w http.ResponseWriter, r *http.Request) error {
	if _, err := rest.ParseFilter(r.URL.Query()); err != nil {
		return err
	}
	var body any
	if raw := rest.Peek[json.RawMessage](r); raw != nil {
		body = raw
	} else if r.ContentLength > 0 {
		return g.toAny(w, r) // where the node names what is wrong
	}
	answered, failed := callAll[api.Bulk](r.Context(), g, g.View.Nodes(), bulkTime, r.Method, r.URL.RequestURI(), body)
	all := api.Bulk{Done: []string{}, Failed: []api.BulkFailure{}}
	for _, f := range failed {
		if refusal, ok := errors.AsType[*cluster.Refusal](f.err); ok && refusal.Code == http.StatusBadRequest {
			return refusal
		}
		all.Failed = append(all.Failed, api.BulkFailure{ID: f.node.ID, Message: "this node may have more that match: " + f.err.Error()})
	}
	for _, id := range g.View.Absent(g.LostAfter) {
		all.Failed = append(all.Failed, api.BulkFailure{ID: id, Message: "this node may have more that match: it has lately left the cluster"})
	}
	for _, a := range answered {
		all.Done, all.Failed = append(all.Done, a.body.Done...), append(all.Failed, a.body.Failed...)
	}
	return answer(w, all)
}

// endings pages as list does.
func (g *Gateway) endings(w http.ResponseWriter, r *http.Request) error {
	limit, err := rest.ParseLimit(r.URL.Query())
	if err != nil {
		return err
	}
	pages, err := gatherFor[[]api.Ending](g, w, r, g.View.Nodes(), r.URL.RequestURI())
	if err != nil {
		return err
	}
	all, more := []api.Ending{}, false
	for _, page := range pages {
		all, more = append(all, page.body...), more || page.header.Get(api.HeaderNextToken) != ""
	}
	slices.SortFunc(all, func(a, b api.Ending) int {
		return cmp.Or(b.EndedAt.Compare(a.EndedAt), cmp.Compare(b.SandboxID, a.SandboxID))
	})
	if len(all) > limit || more {
		all = all[:limit]
		w.Header().Set(api.HeaderNextToken, rest.Token(all[limit-1].EndedAt, all[limit-1].SandboxID))
	}
	return answer(w, all)
}
