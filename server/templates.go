package server

import (
	"context"

	"aenv/repo"
	"aenv/server/internal/machine"
	"aenv/server/internal/rest"
	"aenv/server/internal/template"
)

// BuildConfig bounds template builds.
type BuildConfig struct{}

func defaultBuildConfig() BuildConfig { return BuildConfig{} }

func (BuildConfig) check() error { return nil }

// templates is the part of a node that finds and makes templates.
type templates struct{ rest.TemplateService }

func openTemplates(_ context.Context, h home, r *repo.Repo, host *machine.Host) (templates, error) {
	catalog := template.NewCatalog(r, host, template.Size{CPUs: h.Sandbox.CPUs, MemoryMiB: h.Sandbox.MemoryMB})
	return templates{rest.TemplateService{Templates: catalog}}, nil
}

// close gives up the work in progress, and waits for its machines to stop.
func (t templates) close() { t.Templates.Close() }
