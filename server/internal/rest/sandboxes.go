package rest

import (
	"net/http"
	"time"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

// defaultTimeout is a sandbox's lifetime in seconds where a request gives none.
const defaultTimeout = 300

func (s *Service) get(r *http.Request) (reply, error) {
	record, err := s.Sandboxes.Get(pathID(r))
	return reply{status: http.StatusOK, body: s.info(record)}, err
}

func (s *Service) ending(r *http.Request) (reply, error) {
	ending, err := s.Sandboxes.Ending(pathID(r))
	return reply{status: http.StatusOK, body: ending}, err
}

func (s *Service) delete(r *http.Request) (reply, error) {
	return noContent, s.Sandboxes.Delete(pathID(r))
}

func (s *Service) connect(r *http.Request) (reply, error) { return s.connectSandbox(r, false) }

type resumeBody struct {
	api.Connect
	AutoPause *bool `json:"autoPause"`
}

// resume is the old form of connect, for which a running sandbox is a conflict.
func (s *Service) resume(r *http.Request) (reply, error) {
	body, err := decode[resumeBody](r)
	if err != nil {
		return reply{}, err
	}
	if record, err := s.Sandboxes.Get(pathID(r)); err == nil && body.AutoPause != nil && *body.AutoPause != record.AutoPause {
		return reply{}, invalid("autoPause is %t for this sandbox, and can be set only when a sandbox is created", record.AutoPause)
	}
	return s.connectSandbox(r, true)
}

func (s *Service) connectSandbox(r *http.Request, onlyPaused bool) (reply, error) {
	body, err := decode[api.Connect](r)
	c := checker{err}
	options := sandbox.ConnectOptions{
		Timeout: c.timeout(body.Timeout, defaultTimeout), Size: c.size(body.CPUCount, body.MemoryMB),
		Boot: isFalse(body.Memory), OnlyPaused: onlyPaused,
	}
	if c.err != nil {
		return reply{}, c.err
	}
	record, resumed, err := s.Sandboxes.Connect(r.Context(), pathID(r), options)
	if resumed {
		return reply{status: http.StatusCreated, body: s.access(record), timing: s.Sandboxes.Timing(record.ID)}, err
	}
	return reply{status: http.StatusOK, body: s.access(record)}, err
}

func (s *Service) pause(r *http.Request) (reply, error) {
	body, err := decode[api.Pause](r)
	if err != nil {
		return reply{}, err
	}
	options := sandbox.PauseOptions{DiskOnly: isFalse(body.Memory), Healthy: body.RequireHealthyGuest}
	err = s.Sandboxes.Pause(r.Context(), pathID(r), options)
	return reply{status: http.StatusNoContent, timing: s.Sandboxes.Timing(pathID(r))}, err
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
	return noContent, s.Sandboxes.SetTimeout(r.Context(), pathID(r), timeout, false)
}

// refresh is the old way to keep a sandbox alive. It never shortens its life.
func (s *Service) refresh(r *http.Request) (reply, error) {
	body, err := decode[api.Refresh](r)
	c := checker{err}
	timeout := time.Duration(c.number("duration", body.Duration, defaultTimeout, 0, maxSeconds)) * time.Second
	if c.err != nil {
		return reply{}, c.err
	}
	return noContent, s.Sandboxes.SetTimeout(r.Context(), pathID(r), timeout, true)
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
