package rest

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"

	"aenv/server/api"
)

const maxEvents = 1000

func (s *Service) logs(r *http.Request) (reply, error) {
	entries, err := s.events(r, "cursor")
	return reply{status: http.StatusOK, body: api.SandboxLogs{Logs: entries}}, err
}

func (s *Service) logsV1(r *http.Request) (reply, error) {
	entries, err := s.events(r, "start")
	lines := make([]api.SandboxLogLine, len(entries))
	for i, e := range entries {
		object := maps.Clone(e.Fields)
		object["level"], object["message"], object["logger"] = e.Level, e.Message, "sandbox"
		text, _ := json.Marshal(object) // strings always encode
		lines[i] = api.SandboxLogLine{Timestamp: e.Timestamp, Line: string(text)}
	}
	return reply{status: http.StatusOK, body: api.SandboxLogsV1{Logs: lines, LogEntries: entries}}, err
}

// events answers a query whose parameter of the given name is a time in milliseconds.
func (s *Service) events(r *http.Request, from string) ([]api.SandboxLogEntry, error) {
	var c checker
	query := r.URL.Query()
	first, last := c.param(query, from, 0), int64(math.MaxInt64)
	limit := c.param(query, "limit", maxEvents)
	var least slog.Level
	if least.UnmarshalText([]byte(cmp.Or(query.Get("level"), "debug"))) != nil {
		c.fail(invalid("level must be debug, info, warn or error, not %.40q", query.Get("level")))
	}
	events, err := s.Sandboxes.Events(pathID(r))
	c.fail(err)
	switch direction := query.Get("direction"); direction {
	case "backward":
		slices.Reverse(events)
		first, last = 0, cmp.Or(first, last)
	case "forward", "":
	default:
		c.fail(invalid("direction must be forward or backward, not %.40q", direction))
	}
	entries := []api.SandboxLogEntry{}
	for _, e := range events {
		at := e.Time.UnixMilli()
		if int64(len(entries)) < limit && first <= at && at <= last && e.Level >= least && strings.Contains(e.Message, query.Get("search")) {
			entries = append(entries, api.SandboxLogEntry{Timestamp: e.Time, Level: strings.ToLower(e.Level.String()), Message: e.Message, Fields: e.Fields})
		}
	}
	return entries, c.err
}
