package rest

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
	"aenv/server/internal/template"
)

// listing is the query of a list of sandboxes.
type listing struct {
	states       []string
	metadata     map[string]string
	template     string
	startedAfter time.Time
	direction    int     // 1 for oldest first, -1 for newest first
	after        *cursor // the last of the previous page
	limit        int
}

// cursor is a sandbox's place in a listing. It stays valid if the sandbox goes.
type cursor struct {
	started int64
	id      string
}

func cursorOf(r sandbox.Record) cursor { return cursor{r.StartedAt.UnixNano(), r.ID} }

func (a cursor) compare(b cursor) int {
	return cmp.Or(cmp.Compare(a.started, b.started), cmp.Compare(a.id, b.id))
}

func (s *Service) list(r *http.Request) (reply, error) {
	l, err := parseListing(r.URL.Query())
	if err != nil {
		return reply{}, err
	}
	return s.page(l), nil
}

// listV1 gives all running sandboxes at once.
func (s *Service) listV1(r *http.Request) (reply, error) {
	metadata, err := parseMetadata(r.URL.Query().Get("metadata"))
	if err != nil {
		return reply{}, err
	}
	return s.page(listing{states: []string{string(sandbox.Running)}, metadata: metadata, direction: -1}), nil
}

func (s *Service) page(l listing) reply {
	records := slices.DeleteFunc(s.Sandboxes.List(), func(r sandbox.Record) bool { return !l.matches(r) })
	slices.SortFunc(records, func(a, b sandbox.Record) int { return l.direction * cursorOf(a).compare(cursorOf(b)) })
	out := reply{status: http.StatusOK}
	if l.limit > 0 && len(records) > l.limit {
		records = records[:l.limit]
		last := cursorOf(records[l.limit-1])
		out.nextToken = fmt.Sprintf("%d.%s", last.started, last.id)
	}
	infos := make([]api.SandboxInfo, len(records))
	for i, r := range records {
		infos[i] = s.info(r)
		infos[i].EnvdAccessToken, infos[i].TrafficAccessToken = "", ""
	}
	out.body = infos
	return out
}

func (l listing) matches(r sandbox.Record) bool {
	for key, want := range l.metadata {
		if got, ok := r.Metadata[key]; !ok || got != want {
			return false
		}
	}
	name, _ := template.Split(r.Template)
	return slices.Contains(l.states, string(r.Shown())) &&
		(l.template == "" || l.template == name || template.SnapshotID(l.template) == template.SnapshotID(r.Template)) &&
		!r.StartedAt.Before(l.startedAfter) &&
		(l.after == nil || l.direction*cursorOf(r).compare(*l.after) > 0)
}

func parseListing(query url.Values) (l listing, err error) {
	known := []string{string(sandbox.Running), string(sandbox.Paused)}
	l = listing{states: known, template: query.Get("template"), direction: -1}
	if states := strings.Join(query["state"], ","); states != "" {
		l.states = strings.Split(states, ",")
	}
	for _, state := range l.states {
		if !slices.Contains(known, state) {
			return l, invalid("state must be running or paused, not %.40q", state)
		}
	}
	switch order := query.Get("order"); order {
	case "asc":
		l.direction = 1
	case "desc", "":
	default:
		return l, invalid("order must be asc or desc, not %.40q", order)
	}
	if text := query.Get("startedAfter"); text != "" {
		if l.startedAfter, err = time.Parse(time.RFC3339, text); err != nil {
			return l, invalid("startedAfter must be a time such as 2026-01-02T15:04:05Z, not %.40q", text)
		}
	}
	if token := query.Get("nextToken"); token != "" {
		digits, id, ok := strings.Cut(token, ".")
		started, err := strconv.ParseInt(digits, 10, 64)
		if !ok || err != nil {
			return l, invalid("nextToken is not from this listing")
		}
		l.after = &cursor{started, id}
	}
	if l.limit, err = ParseLimit(query); err != nil {
		return l, err
	}
	l.metadata, err = parseMetadata(query.Get("metadata"))
	return l, err
}

// ParseLimit returns the size of a page.
func ParseLimit(query url.Values) (int, error) {
	text := query.Get("limit")
	if text == "" {
		return maxPage, nil
	}
	limit, err := strconv.Atoi(text)
	if err != nil || limit < 1 {
		return 0, invalid("limit must be a whole number from 1, not %.40q", text)
	}
	return min(limit, maxPage), nil
}

// parseMetadata undoes the two encodings that the SDKs add to the query's own.
func parseMetadata(text string) (map[string]string, error) {
	filter := map[string]string{}
	pairs, err := url.ParseQuery(text)
	if err != nil {
		return nil, invalid("metadata must be URL-encoded key=value pairs: %w", err)
	}
	for key, values := range pairs {
		filter[unescapeIfAble(key)] = unescapeIfAble(values[0])
	}
	return filter, nil
}

func unescapeIfAble(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}
