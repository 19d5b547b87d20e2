package build

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/template"
)

// What is ready is in the repository, which other nodes and tools change too.
// Only what is not, and every log, is in this node's records.

// records returns a template's records, oldest first.
func (s *Service) records(name string) (records []Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.builds[name] {
		records = append(records, b.record())
	}
	return records
}

// view is all that is known of a template.
type view struct {
	versions []template.Version
	records  []Record
}

// look reads the records first, so that a build which ends meanwhile is not missed.
func (s *Service) look(ctx context.Context, name string) (v view, err error) {
	v.records = s.records(name)
	if v.versions, err = s.opts.Catalog.Versions(ctx, name); err == nil && len(v.records)+len(v.versions) == 0 {
		err = noTemplate(name)
	}
	return v, err
}

func noTemplate(name string) error {
	return fault.New(fault.ErrNotFound, "template %.300q not found", name)
}

// Status returns a build's state and all of its log, which must not be changed.
func (s *Service) Status(ctx context.Context, name, id string) (api.BuildStatus, error) {
	status := api.BuildStatus{TemplateID: name, BuildID: id, Status: api.BuildReady}
	s.mu.Lock()
	b, err := s.find(name, id)
	s.mu.Unlock()
	if err != nil {
		versions, failed := s.opts.Catalog.Versions(ctx, name)
		if slices.ContainsFunc(versions, func(v template.Version) bool { return v.BuildID() == id }) {
			return status, nil
		}
		return status, cmp.Or(failed, err)
	}
	b.mu.Lock()
	status.Status, status.Reason, status.LogEntries = b.Status, b.Failure, b.lines.entries
	finished := b.Finished()
	b.mu.Unlock()
	if !finished {
		return status, nil
	}
	var cached bool
	if status.LogEntries, cached = s.logs.Get(id); !cached {
		if status.LogEntries, err = readLog(b.logPath); err == nil {
			s.logs.Add(id, status.LogEntries)
		}
	}
	return status, err
}

// Alias says that a template exists. One that has no tag does only while
// it is being built under tags alone. So of many workers that each build a name
// unless it exists, none goes on to a template that cannot start.
func (s *Service) Alias(ctx context.Context, name string) (api.TemplateAlias, error) {
	coming := slices.ContainsFunc(s.records(name), func(r Record) bool {
		return building(r) && slices.ContainsFunc(r.Tags, func(tag string) bool { return tag != api.DefaultTag })
	})
	ref, err := s.opts.Catalog.Find(ctx, name)
	if id, _ := template.Split(ref.Name); err == nil {
		return api.TemplateAlias{TemplateID: id, Public: template.Version{Ref: ref}.Public()}, nil
	}
	versions, failed := s.opts.Catalog.Versions(ctx, name)
	if coming || slices.ContainsFunc(versions, func(v template.Version) bool { return v.Tag() != "" }) {
		return api.TemplateAlias{TemplateID: name, Public: len(versions) > 0 && template.Head(versions).Public()}, nil
	}
	return api.TemplateAlias{}, cmp.Or(failed, err)
}

// Tags lists a template's tags by name. One that has no ready build yet points
// at the build that is running for it.
func (s *Service) Tags(ctx context.Context, name string) ([]api.Tag, error) {
	v, err := s.look(ctx, name)
	tags := map[string]api.Tag{}
	for _, r := range v.records {
		for _, tag := range r.Tags {
			if r.Status == api.BuildBuilding {
				tags[tag] = api.Tag{Tag: tag, BuildID: r.ID, CreatedAt: r.Created}
			}
		}
	}
	for _, version := range v.versions {
		if tag := version.Tag(); tag != "" {
			tags[tag] = api.Tag{Tag: tag, BuildID: version.BuildID(), CreatedAt: version.Time}
		}
	}
	list := slices.AppendSeq([]api.Tag{}, maps.Values(tags))
	slices.SortFunc(list, func(a, b api.Tag) int { return strings.Compare(a.Tag, b.Tag) })
	return list, err
}

// Describe returns a template with all its builds, newest first.
func (s *Service) Describe(ctx context.Context, name string) (api.Template, error) {
	v, err := s.look(ctx, name)
	if err != nil {
		return api.Template{}, err
	}
	summaries, err := s.opts.Catalog.Summarize(ctx, v.versions)
	if err != nil {
		return api.Template{}, err
	}
	builds := map[string]api.Build{}
	for _, r := range v.records {
		builds[r.ID] = r.build()
	}
	var head *template.Summary
	for i, summary := range summaries {
		b, known := builds[summary.BuildID()]
		if !known {
			b = readyBuild(summary)
		}
		if b.DiskSizeMB = summary.DiskBytes >> 20; summary.Tag() != "" {
			b.Tags = append(b.Tags, summary.Tag())
		}
		builds[b.BuildID] = b
		if head == nil || template.Head([]template.Version{head.Version, summary.Version}).Name == summary.Name {
			head = &summaries[i]
		}
	}
	t := describe(name, head, v.records)
	t.Builds = slices.SortedFunc(maps.Values(builds), NewestFirst)
	t.BuildCount, t.CreatedAt = len(builds), t.Builds[len(builds)-1].CreatedAt
	if head != nil && head.Tag() == api.DefaultTag {
		t.DefaultBuild = new(builds[head.BuildID()])
	}
	return t, nil
}

// NewestFirst is the order of builds.
func NewestFirst(a, b api.Build) int {
	return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), strings.Compare(a.BuildID, b.BuildID))
}

func (r Record) build() api.Build {
	b := api.Build{
		BuildID: r.ID, Status: r.Status, CreatedAt: r.Created, UpdatedAt: r.Updated, Tags: []string{}, EnvdVersion: guest.Version,
		CPUCount: r.Size.CPUs, MemoryMB: r.Size.MemoryMiB, MaxCPUCount: r.MaxSize.CPUs, MaxMemoryMB: r.MaxSize.MemoryMiB,
	}
	if r.Finished() {
		b.FinishedAt = r.Updated
	}
	return b
}

func readyBuild(s template.Summary) api.Build {
	return Record{ID: s.BuildID(), Status: api.BuildReady, Created: s.Built(), Updated: s.Time, Spec: Spec{Size: s.Size, MaxSize: s.MaxSize}}.build()
}

// describe needs a head or a record.
func describe(name string, head *template.Summary, records []Record) api.Template {
	t := api.Template{
		TemplateID: name, Names: []string{name}, Aliases: []string{name}, IsDefault: name == template.Base,
		BuildCount: max(1, len(records)), EnvdVersion: guest.Version,
	}
	if len(records) > 0 {
		last := records[len(records)-1]
		t.CreatedAt, t.UpdatedAt, t.BuildID, t.BuildStatus = records[0].Created, last.Updated, last.ID, last.Status
		t.CPUCount, t.MemoryMB = last.Size.CPUs, last.Size.MemoryMiB
	}
	if head == nil {
		return t
	}
	t.BuildID, t.Public, t.CPUCount, t.MemoryMB, t.DiskSizeMB = head.BuildID(), head.Public(), head.Size.CPUs, head.Size.MemoryMiB, head.DiskBytes>>20
	if len(records) == 0 || head.Built().Before(t.CreatedAt) {
		t.CreatedAt = head.Built()
	}
	if len(records) == 0 || head.Built().After(records[len(records)-1].Created) {
		t.UpdatedAt, t.BuildStatus = head.Time, api.BuildReady
	}
	return t
}

// unbuiltToken starts a token among the templates that have no version. No name starts so.
const unbuiltToken = "~"

// List returns a page of templates, and the token of the next if there is one.
// Those without a version come first, and then the catalog's.
func (s *Service) List(ctx context.Context, token string, limit int) (page []api.Template, next string, err error) {
	page = []api.Template{}
	preparing := s.opts.Catalog.Preparing()
	if after, ok := strings.CutPrefix(token, unbuiltToken); ok || token == "" {
		for _, name := range s.neverReady(after, slices.Collect(maps.Keys(preparing))) {
			records := s.recordsWith(preparing, name)
			versions, err := s.opts.Catalog.Versions(ctx, name)
			if err != nil {
				return nil, "", err
			} else if len(versions) > 0 || len(records) == 0 {
				continue
			}
			if page = append(page, describe(name, nil, records)); len(page) == limit {
				return page, unbuiltToken + name, nil
			}
		}
		token = ""
	}
	heads, next, err := s.opts.Catalog.List(ctx, token, limit-len(page))
	if err != nil {
		return nil, "", err
	}
	summaries, err := s.opts.Catalog.Summarize(ctx, heads)
	for _, head := range summaries {
		name, _ := template.Split(head.Name)
		page = append(page, describe(name, &head, s.recordsWith(preparing, name)))
	}
	return page, next, err
}

func building(r Record) bool { return r.Status == api.BuildBuilding }

// recordsWith counts an import or a boot for a sandbox as a build.
func (s *Service) recordsWith(preparing map[string]time.Time, name string) []Record {
	records := s.records(name)
	if began, ok := preparing[name]; ok && !slices.ContainsFunc(records, building) {
		records = append(records, Record{ID: uuid.Nil.String(), Status: api.BuildBuilding, Created: began, Updated: began})
	}
	return records
}

// InProgress lists the templates that this node is building, importing or booting, by name.
func (s *Service) InProgress() []api.Template {
	preparing, list := s.opts.Catalog.Preparing(), []api.Template{}
	s.mu.Lock()
	names := slices.AppendSeq(slices.Collect(maps.Keys(s.builds)), maps.Keys(preparing))
	s.mu.Unlock()
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if records := slices.DeleteFunc(s.recordsWith(preparing, name), func(r Record) bool { return !building(r) }); len(records) > 0 {
			list = append(list, describe(name, nil, records))
		}
	}
	return list
}

// neverReady returns the sorted names, after the given one, that are among these or have records but no ready one.
func (s *Service) neverReady(after string, names []string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, builds := range s.builds {
		if !slices.ContainsFunc(builds, func(b *build) bool { return b.record().Status == api.BuildReady }) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name <= after })
}
