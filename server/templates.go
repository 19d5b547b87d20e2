package server

import (
	"errors"
	"time"

	"aenv/repo"
	"aenv/server/internal/build"
	"aenv/server/internal/machine"
	"aenv/server/internal/records"
	"aenv/server/internal/template"
)

// BuildConfig bounds template builds. docs/reference/settings.md explains each setting.
type BuildConfig struct {
	Concurrency  int      `toml:"concurrency"`
	StepTimeout  Duration `toml:"step_timeout"`
	ReadyTimeout Duration `toml:"ready_timeout"`
	MaxUpload    Bytes    `toml:"max_upload"`
	Retention    Duration `toml:"retention"`
}

func (c BuildConfig) check() error {
	switch {
	case c.Concurrency < 1:
		return errors.New("build.concurrency must be at least 1")
	case c.StepTimeout.Duration <= 0 || c.ReadyTimeout.Duration <= 0 || c.MaxUpload <= 0:
		return errors.New("build.step_timeout, build.ready_timeout and build.max_upload must be above zero")
	case c.Retention.Duration < time.Hour:
		return errors.New("build.retention must be at least 1h")
	}
	return nil
}

func openTemplates(h home, db *records.DB, r *repo.Repo, host *machine.Host) (*template.Catalog, *build.Service, error) {
	size, c := template.Size{CPUs: h.Sandbox.CPUs, MemoryMiB: h.Sandbox.MemoryMB}, h.Build
	catalog := template.NewCatalog(r, host, template.Options{
		Size: size, Registry: h.Registry, Retention: c.Retention.Duration, ReadyTimeout: c.ReadyTimeout.Duration, Warm: true,
		Images: h.Sandbox.Images, ImageRecheck: h.Sandbox.ImageRecheck.Duration,
	})
	host.Modules = catalog.Modules
	builds, err := build.Open(build.Options{
		Repo: r, Host: host, Catalog: catalog, Records: db.Builds, Dir: h.path("builds"), DefaultSize: size,
		Concurrency: c.Concurrency, StepTimeout: c.StepTimeout.Duration, MaxUpload: int64(c.MaxUpload), Retention: c.Retention.Duration,
	})
	if err != nil {
		catalog.Close()
	}
	return catalog, builds, err
}
