package rest

import (
	"net/http"
	"time"

	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/sandbox"
)

// defaultTimeout is a sandbox's lifetime in seconds where a request gives none.
const defaultTimeout = 300

func (s *Service) create(r *http.Request) (reply, error)   { return s.createSandbox(r, true) }
func (s *Service) createV1(r *http.Request) (reply, error) { return s.createSandbox(r, false) }

func (s *Service) createSandbox(r *http.Request, alwaysSecure bool) (reply, error) {
	body, err := decode[api.NewSandbox](r)
	c := checker{err}
	if body.TemplateID == "" {
		c.fail(invalid("templateID is required"))
	}
	spec := sandbox.Spec{
		Template:   body.TemplateID,
		Size:       c.size(body.CPUCount, body.MemoryMB),
		Timeout:    c.timeout(body.Timeout, defaultTimeout),
		Metadata:   body.Metadata,
		Env:        c.env(body.EnvVars),
		Secure:     alwaysSecure || body.Secure != nil && *body.Secure,
		AutoPause:  body.AutoPause,
		Retention:  c.retention(body.PausedRetention),
		NoInternet: body.AllowInternetAccess != nil && !*body.AllowInternetAccess,
	}
	c.withMemory("autoPauseMemory", body.AutoPauseMemory)
	if body.Network != nil || body.AutoResume != nil && body.AutoResume.Enabled {
		c.fail(fault.New(fault.ErrUnsupported, "network and autoResume are not supported by this node"))
	}
	c.unused("volumeMounts", body.VolumeMounts, nil)
	c.unused("mcp", body.MCP, nil)
	c.unused("iam", body.IAM, nil)
	if c.err != nil {
		return reply{}, c.err
	}
	record, err := s.Sandboxes.Create(r.Context(), spec)
	return reply{status: http.StatusCreated, body: s.access(record)}, err
}

func (s *Service) get(r *http.Request) (reply, error) {
	record, err := s.Sandboxes.Get(pathID(r))
	return reply{status: http.StatusOK, body: s.info(record)}, err
}

func (s *Service) delete(r *http.Request) (reply, error) {
	return noContent, s.Sandboxes.Delete(pathID(r))
}

func (s *Service) connect(r *http.Request) (reply, error) { return s.connectSandbox(r, false) }

// resume is the old form of connect, for which a running sandbox is a conflict.
func (s *Service) resume(r *http.Request) (reply, error) { return s.connectSandbox(r, true) }

func (s *Service) connectSandbox(r *http.Request, onlyPaused bool) (reply, error) {
	body, err := decode[api.Connect](r)
	c := checker{err}
	timeout, size := c.timeout(body.Timeout, defaultTimeout), c.size(body.CPUCount, body.MemoryMB)
	c.withMemory("memory", body.Memory)
	if c.err != nil {
		return reply{}, c.err
	}
	record, resumed, err := s.Sandboxes.Connect(r.Context(), pathID(r), timeout, size, onlyPaused)
	if resumed {
		return reply{status: http.StatusCreated, body: s.access(record)}, err
	}
	return reply{status: http.StatusOK, body: s.access(record)}, err
}

func (s *Service) pause(r *http.Request) (reply, error) {
	body, err := decode[api.Pause](r)
	c := checker{err}
	if c.withMemory("memory", body.Memory); c.err != nil {
		return reply{}, c.err
	}
	return noContent, s.Sandboxes.Pause(r.Context(), pathID(r), body.RequireHealthyGuest)
}

func (s *Service) setTimeout(r *http.Request) (reply, error) {
	body, err := decode[api.Timeout](r)
	c := checker{err}
	if body.Timeout == nil {
		c.fail(invalid("timeout is required"))
	}
	timeout := c.timeout(body.Timeout, 0)
	if c.err != nil {
		return reply{}, c.err
	}
	return noContent, s.Sandboxes.SetTimeout(r.Context(), pathID(r), timeout)
}

func (s *Service) setRetention(r *http.Request) (reply, error) {
	body, err := decode[api.Retention](r)
	c := checker{err}
	retention := c.retention(body.PausedRetention)
	if c.err != nil {
		return reply{}, c.err
	}
	return noContent, s.Sandboxes.SetRetention(r.Context(), pathID(r), retention)
}

func (s *Service) fork(r *http.Request) (reply, error) {
	body, err := decode[api.Fork](r)
	c := checker{err}
	count, timeout := c.number("count", body.Count, 1, 1, maxFork), c.timeout(body.Timeout, defaultTimeout)
	if c.err != nil {
		return reply{}, c.err
	}
	children, err := s.Sandboxes.Fork(r.Context(), pathID(r), int(count), timeout)
	results := make([]api.ForkResult, len(children))
	for i, child := range children {
		if child.Err != nil {
			results[i].Error = s.describe(r, child.Err)
		} else {
			results[i].Sandbox = new(s.access(child.Record))
		}
	}
	return reply{status: http.StatusCreated, body: results}, err
}

func (s *Service) access(r sandbox.Record) api.Sandbox {
	return api.Sandbox{
		SandboxID: r.ID, TemplateID: r.Template, Alias: r.Template, ClientID: "aenv", Domain: s.Domain,
		EnvdVersion: r.Model.Guest, EnvdAccessToken: r.AccessToken, CPUCount: r.Model.CPUs, MemoryMB: r.Model.MemoryMiB,
	}
}

func (s *Service) info(r sandbox.Record) api.SandboxInfo {
	info := api.SandboxInfo{
		Sandbox: s.access(r), State: string(r.State), StartedAt: r.StartedAt, EndAt: r.EndAt,
		DiskSizeMB: r.DiskBytes >> 20, Metadata: r.Metadata, Lifecycle: api.Lifecycle{OnTimeout: "kill"},
	}
	if info.Metadata == nil {
		info.Metadata = map[string]string{}
	}
	if r.AutoPause {
		info.Lifecycle.OnTimeout = "pause"
	}
	if r.Durable() {
		info.Durability = api.Durable
	} else if r.State == sandbox.Paused {
		info.Durability = api.Local
	}
	if r.NoInternet {
		info.AllowInternetAccess = new(false)
	}
	if r.Retention != 0 {
		info.PausedRetention = new(int64(r.Retention / time.Second))
	}
	if !r.ExpiresAt.IsZero() {
		info.ExpiresAt = &r.ExpiresAt
	}
	return info
}
