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

	"github.com/gorilla/mux"

	"aenv/server/api"
	"aenv/server/internal/build"
	"aenv/server/internal/template"
)

const maxFreeDiskMiB = 1 << 20

var (
	buildStatuses = []string{api.BuildWaiting, api.BuildBuilding, api.BuildReady, api.BuildError}
	// buildLevels are in the order of their weight.
	buildLevels = []string{"debug", "info", "warn", "error"}
)

func (s *Service) createBuild(r *http.Request) (reply, error) {
	body, err := decode[api.NewBuild](r)
	c := checker{err}
	name, tag := template.Split(cmp.Or(body.Name, body.Alias))
	if name == "" {
		c.fail(invalid("name is required"))
	} else if body.Name != "" && body.Alias != "" && body.Alias != body.Name && body.Alias != name {
		c.fail(invalid("alias is the old spelling of name, and the two differ"))
	}
	if tag != "" || len(body.Tags) == 0 {
		body.Tags = append(body.Tags, cmp.Or(tag, api.DefaultTag))
	}
	slices.Sort(body.Tags)
	spec := build.Spec{
		Template: name, Tags: slices.Compact(body.Tags), Size: c.size(body.CPUCount, body.MemoryMB),
		MaxSize: template.Size{
			CPUs:      int(c.number("maxCpuCount", body.MaxCPUCount, 0, 1, template.MaxCPUs)),
			MemoryMiB: int(c.number("maxMemoryMB", body.MaxMemoryMB, 0, template.MinMemoryMiB, template.MaxMemoryMiB)),
		},
		MinFreeBytes: c.number("minFreeDiskMb", body.MinFreeDiskMB, 0, 0, maxFreeDiskMiB) << 20,
	}
	if c.err != nil {
		return reply{}, c.err
	}
	record, err := s.Builds.Create(spec)
	if err != nil {
		return reply{}, err
	}
	known, _ := s.Builds.Alias(r.Context(), name) // a new template is not public
	return reply{status: http.StatusAccepted, body: api.CreatedBuild{
		TemplateID: name, BuildID: record.ID, Public: known.Public, Names: []string{name}, Aliases: []string{name}, Tags: spec.Tags,
	}}, nil
}

func (s *Service) findUpload(r *http.Request) (reply, error) {
	present, ticket, err := s.Builds.Uploads.Ask(mux.Vars(r)["hash"], time.Now())
	scheme := "http"
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		scheme = "https"
	}
	address := fmt.Sprintf("%s://%s%s?ticket=%s", scheme, r.Host, r.URL.EscapedPath(), ticket)
	return reply{status: http.StatusCreated, body: api.Upload{Present: present, URL: address}}, err
}

// upload takes a ticket in place of the API key.
func (s *Service) upload(w http.ResponseWriter, r *http.Request) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(build.TicketLife)) // every real connection takes one
	if err := s.Builds.Uploads.Put(mux.Vars(r)["hash"], r.URL.Query().Get("ticket"), r.Body, r.ContentLength); err != nil {
		WriteError(w, s.describe(r, err))
	}
}

func buildID(r *http.Request) string { return strings.ToLower(mux.Vars(r)["buildID"]) }

func (s *Service) startBuild(r *http.Request) (reply, error) {
	recipe, err := decode[api.Recipe](r)
	if err != nil {
		return reply{}, err
	}
	return reply{status: http.StatusAccepted}, s.Builds.Start(templateName(r), buildID(r), recipe)
}

// readBuild returns a build with the entries of the query's level and above, and the query's limit.
func (s *Service) readBuild(r *http.Request) (status api.BuildStatus, limit int, err error) {
	query := r.URL.Query()
	if limit, err = ParseLimit(query); err != nil {
		return status, 0, err
	}
	least := slices.Index(buildLevels, cmp.Or(query.Get("level"), buildLevels[0]))
	if least < 0 {
		return status, 0, invalid("level must be one of %s, not %.40q", strings.Join(buildLevels, ", "), query.Get("level"))
	}
	if status, err = s.Builds.Status(r.Context(), templateName(r), buildID(r)); least > 0 {
		status.LogEntries = slices.DeleteFunc(slices.Clone(status.LogEntries), func(e api.BuildLogEntry) bool { return slices.Index(buildLevels, e.Level) < least })
	}
	return status, limit, err
}

func (s *Service) buildStatus(r *http.Request) (reply, error) {
	var c checker
	offset := c.param(r.URL.Query(), "logsOffset", 0)
	if c.err != nil {
		return reply{}, c.err
	}
	status, limit, err := s.readBuild(r)
	rest := status.LogEntries[min(offset, int64(len(status.LogEntries))):]
	status.Logs, status.LogEntries = []string{}, append([]api.BuildLogEntry{}, rest[:min(limit, len(rest))]...)
	return found(status), err
}

// buildLogs reads forward or backward from a time in Unix milliseconds.
func (s *Service) buildLogs(r *http.Request) (reply, error) {
	var c checker
	cursor := c.param(r.URL.Query(), "cursor", 0)
	direction := cmp.Or(r.URL.Query().Get("direction"), "forward")
	if c.err != nil {
		return reply{}, c.err
	} else if direction != "forward" && direction != "backward" {
		return reply{}, invalid("direction must be forward or backward, not %.40q", direction)
	}
	status, limit, err := s.readBuild(r)
	entries, sign := slices.All(status.LogEntries), 1
	if direction == "backward" {
		entries, sign = slices.Backward(status.LogEntries), -1
	}
	page := []api.BuildLogEntry{}
	for _, entry := range entries {
		if len(page) < limit && (cursor == 0 || sign*cmp.Compare(entry.Timestamp.UnixMilli(), cursor) >= 0) {
			page = append(page, entry)
		}
	}
	return found(api.BuildLogs{Logs: page}), err
}

func (s *Service) listBuilds(r *http.Request) (reply, error) {
	t, err := s.Builds.Describe(r.Context(), templateName(r))
	if err != nil {
		return reply{}, err
	}
	page, next, err := pageOfBuilds(t.Builds, r.URL.Query())
	return reply{status: http.StatusOK, body: page, nextToken: next}, err
}

func pageOfBuilds(builds []api.Build, query url.Values) (page []api.Build, next string, err error) {
	limit, err := ParseLimit(query)
	if err != nil {
		return nil, "", err
	}
	list := func(name string) []string {
		return strings.FieldsFunc(strings.Join(query[name], ","), func(c rune) bool { return c == ',' })
	}
	statuses, tags := list("statuses"), list("tags")
	for _, status := range statuses {
		if !slices.Contains(buildStatuses, status) {
			return nil, "", invalid("statuses must be among %s, not %.40q", strings.Join(buildStatuses, ", "), status)
		}
	}
	var after *api.Build
	if token := query.Get("nextToken"); token != "" {
		digits, id, ok := strings.Cut(token, ".")
		created, err := strconv.ParseInt(digits, 10, 64)
		if !ok || err != nil {
			return nil, "", invalid("nextToken is not from this listing")
		}
		after = &api.Build{BuildID: id, CreatedAt: time.Unix(0, created)}
	}
	page = slices.DeleteFunc(builds, func(b api.Build) bool {
		return after != nil && build.NewestFirst(b, *after) <= 0 || len(statuses) > 0 && !slices.Contains(statuses, b.Status) ||
			len(tags) > 0 && !slices.ContainsFunc(tags, func(tag string) bool { return slices.Contains(b.Tags, tag) })
	})
	if len(page) > limit {
		page, next = page[:limit], fmt.Sprintf("%d.%s", page[limit-1].CreatedAt.UnixNano(), page[limit-1].BuildID)
	}
	return page, next, nil
}
