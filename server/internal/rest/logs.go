package rest

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"maps"
	"math"
	"slices"
	"strings"

	"aenv/server/api"
)

const maxEvents = 1000

func (c *call) logs() (reply, error) {
	entries, err := c.events("cursor")
	return found(api.SandboxLogs{Logs: entries}), err
}

func (c *call) logsV1() (reply, error) {
	entries, err := c.events("start")
	lines := make([]api.SandboxLogLine, len(entries))
	for i, e := range entries {
		object := maps.Clone(e.Fields)
		object["level"], object["message"], object["logger"] = e.Level, e.Message, "sandbox"
		text, _ := json.Marshal(object) // strings always encode
		lines[i] = api.SandboxLogLine{Timestamp: e.Timestamp, Line: string(text)}
	}
	return found(api.SandboxLogsV1{Logs: lines, LogEntries: entries}), err
}

// events answers a query whose parameter of the given name is a time in milliseconds.
func (c *call) events(from string) ([]api.SandboxLogEntry, error) {
	first, last := c.param(c.query, from, 0), int64(math.MaxInt64)
	limit := c.param(c.query, "limit", maxEvents)
	var least slog.Level
	if least.UnmarshalText([]byte(cmp.Or(c.query.Get("level"), "debug"))) != nil {
		c.fail(invalid("level must be debug, info, warn or error, not %.40q", c.query.Get("level")))
	}
	events, err := c.Sandboxes.Events(c.id)
	c.fail(err)
	if c.oneOf(c.query, "direction", "forward", "backward") == 1 {
		slices.Reverse(events)
		first, last = 0, cmp.Or(first, last)
	}
	entries := []api.SandboxLogEntry{}
	for _, e := range events {
		at := e.Time.UnixMilli()
		if int64(len(entries)) < limit && first <= at && at <= last && e.Level >= least && strings.Contains(e.Message, c.query.Get("search")) {
			entries = append(entries, api.SandboxLogEntry{Timestamp: e.Time, Level: strings.ToLower(e.Level.String()), Message: e.Message, Fields: e.Fields})
		}
	}
	return entries, c.err
}
