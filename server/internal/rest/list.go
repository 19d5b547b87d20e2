package rest

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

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
	return s.page(sandbox.Query{Shown: sandbox.Running, Metadata: metadata}), nil
}

func (s *Service) page(q sandbox.Query) reply {
	records, more := s.Sandboxes.List(q)
	out := reply{status: http.StatusOK}
	if more {
		last := records[len(records)-1].Cursor()
		out.nextToken = fmt.Sprintf("%d.%s", last.Started, last.ID)
	}
	infos := make([]api.SandboxInfo, len(records))
	for i, r := range records {
		infos[i] = s.info(r)
		infos[i].EnvdAccessToken, infos[i].TrafficAccessToken = "", ""
	}
	out.body = infos
	return out
}

func parseListing(query url.Values) (l sandbox.Query, err error) {
	l.Template = query.Get("template")
	states := strings.FieldsFunc(strings.Join(query["state"], ","), func(c rune) bool { return c == ',' })
	for _, state := range states {
		if l.Shown = sandbox.Phase(state); l.Shown != sandbox.Running && l.Shown != sandbox.Paused {
			return l, invalid("state must be running or paused, not %.40q", state)
		}
	}
	if len(slices.Compact(states)) > 1 {
		l.Shown = ""
	}
	switch order := query.Get("order"); order {
	case "asc":
		l.OldestFirst = true
	case "desc", "":
	default:
		return l, invalid("order must be asc or desc, not %.40q", order)
	}
	if text := query.Get("startedAfter"); text != "" {
		if l.StartedAfter, err = time.Parse(time.RFC3339, text); err != nil {
			return l, invalid("startedAfter must be a time such as 2026-01-02T15:04:05Z, not %.40q", text)
		}
	}
	if token := query.Get("nextToken"); token != "" {
		digits, id, ok := strings.Cut(token, ".")
		started, err := strconv.ParseInt(digits, 10, 64)
		if !ok || err != nil {
			return l, invalid("nextToken is not from this listing")
		}
		l.After = &sandbox.Cursor{Started: started, ID: id}
	}
	if l.Limit, err = ParseLimit(query); err != nil {
		return l, err
	}
	l.Metadata, err = parseMetadata(query.Get("metadata"))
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
		if len(slices.Compact(values)) > 1 {
			return nil, invalid("metadata gives %.100q more than one value", key)
		}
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
