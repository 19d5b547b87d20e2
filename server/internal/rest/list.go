package rest

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

func (c *call) list() (reply, error) {
	q := sandbox.Query{
		Template: c.query.Get("template"), OldestFirst: c.oneOf(c.query, "order", "desc", "asc") == 1, After: c.cursor(c.query), Limit: c.limit(c.query),
	}
	states := List(c.query, "state")
	for _, state := range states {
		if q.Shown = sandbox.Phase(state); q.Shown != sandbox.Running && q.Shown != sandbox.Paused {
			c.fail(invalid("state must be running or paused, not %.40q", state))
		}
	}
	if len(slices.Compact(states)) > 1 {
		q.Shown = ""
	}
	if text := c.query.Get("startedAfter"); text != "" && q.StartedAfter.UnmarshalText([]byte(text)) != nil {
		c.fail(invalid("startedAfter must be a time such as 2026-01-02T15:04:05Z, not %.40q", text))
	}
	return c.page(q)
}

// listV1 gives all running sandboxes at once.
func (c *call) listV1() (reply, error) { return c.page(sandbox.Query{Shown: sandbox.Running}) }

func (c *call) page(q sandbox.Query) (_ reply, err error) {
	if q.Metadata, err = parseMetadata(c.query.Get("metadata")); err != nil || c.err != nil {
		return reply{}, cmp.Or(c.err, err)
	}
	records, more := c.Sandboxes.List(q)
	out := reply{status: http.StatusOK}
	if more {
		last := records[len(records)-1].Cursor()
		out.nextToken = fmt.Sprintf("%d.%s", last.Started, last.ID)
	}
	infos := make([]api.SandboxInfo, len(records))
	for i, r := range records {
		infos[i] = c.info(r)
		infos[i].EnvdAccessToken, infos[i].TrafficAccessToken = "", ""
	}
	out.body = infos
	return out, nil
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
