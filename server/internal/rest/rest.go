// Package rest serves the control plane.
package rest

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"syscall"

	"github.com/gorilla/mux"

	"aenv/blockdev/blockd"
	"aenv/internal/cluster"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/observe"
	"aenv/server/internal/page"
	"aenv/server/internal/replay"
	"aenv/server/internal/sandbox"
)

// Service is what the routes work on.
type Service struct {
	Sandboxes *sandbox.Manager
	TemplateService
	Inspector *Inspector
	Meter     *observe.Meter
	Cluster   ClusterService
	Replies   *replay.Log
	// Node describes the node, but for its sandboxes.
	Node   func() (api.Node, error)
	APIKey string
	Domain string
	Log    *slog.Logger
}

// reply is a successful answer. A nil body sends none.
type reply struct {
	status    int
	body      any
	nextToken string
	sandboxID string // of a new sandbox
	timing    string // its steps, for Server-Timing
	// raw, if set, writes the whole answer instead.
	raw func(http.ResponseWriter)
}

var noContent = reply{status: http.StatusNoContent}

type route func(*http.Request) (reply, error)

// Handler returns the routes. All but /health, /openapi.yaml and the page's own files need the API key.
func (s *Service) Handler() http.Handler {
	// IDs arrive in one segment with their slashes escaped.
	router := mux.NewRouter().UseEncodedPath().SkipClean(true)
	s.addTemplateRoutes(router)
	s.addClusterRoutes(router)
	AddPublicRoutes(router)
	metrics := observe.Metrics(s.Meter.Overview)
	s.add(router, []endpoint{
		{"POST", "/sandboxes", s.createV1},
		{"POST", "/v2/sandboxes", s.create},
		{"POST", "/sandboxes-cold", s.createCold},
		{"GET", "/sandboxes", s.listV1},
		{"GET", "/sandboxes/metrics", s.latestMetrics},
		{"GET", "/v2/sandboxes", s.list},
		{"GET", "/sandboxes/{id}", s.get},
		{"DELETE", "/sandboxes/{id}", s.delete},
		{"POST", "/sandboxes/{id}/connect", s.connect},
		{"POST", "/v2/sandboxes/{id}/connect", s.connect},
		{"POST", "/sandboxes/{id}/resume", s.resume},
		{"POST", "/sandboxes/{id}/pause", s.pause},
		{"POST", "/sandboxes/{id}/timeout", s.setTimeout},
		{"PUT", "/sandboxes/{id}/paused-retention", s.setRetention},
		{"POST", "/sandboxes/{id}/fork", s.fork},
		{"POST", "/sandboxes/{id}/snapshots", s.snapshot},
		{"POST", "/sandboxes/{id}/refreshes", s.refresh},
		{"PUT", "/sandboxes/{id}/network", s.setNetwork},
		{"GET", "/sandboxes/{id}/ending", s.ending},
		{"GET", "/sandboxes/{id}/metrics", s.metrics},
		{"GET", "/sandboxes/{id}/logs", s.logsV1},
		{"GET", "/v2/sandboxes/{id}/logs", s.logs},
		{"POST", "/sandboxes/{id}/checkpoints", s.checkpoint},
		{"GET", "/sandboxes/{id}/checkpoints", s.listCheckpoints},
		{"DELETE", "/sandboxes/{id}/checkpoints/{checkpoint}", s.deleteCheckpoint},
		{"POST", "/sandboxes/{id}/rollback", s.rollback},
		{"GET", "/lineage", s.lineage},
		{"GET", "/snapshots", s.listSnapshots},
		{"POST", "/snapshots/{id}/fork", s.forkSnapshot},
		{"GET", "/snapshots/{id}/files", s.inspect(s.listFiles)},
		{"GET", "/snapshots/{id}/file", s.inspect(s.readFile)},
		{"GET", "/snapshots/{id}/diff", s.inspect(s.diffFiles)},
		{"GET", "/overview", s.overview},
		{"GET", "/metrics", func(r *http.Request) (reply, error) {
			return reply{raw: func(w http.ResponseWriter) { metrics.ServeHTTP(w, r) }}, nil
		}},
		{"GET", "/nodes", s.listNodes},
		{"GET", "/nodes/{id}", s.getNode},
	})
	router.NotFoundHandler = s.handle(noRoute)
	router.MethodNotAllowedHandler = s.handle(func(r *http.Request) (reply, error) {
		return reply{}, &api.Error{Code: http.StatusMethodNotAllowed, Message: "this route does not take " + r.Method}
	})
	return router
}

func (s *Service) overview(r *http.Request) (reply, error) {
	if measure, err := ParseRepository(r.URL.Query()); err != nil {
		return reply{}, err
	} else if !measure {
		return found(s.Meter.Glance(r.Context())), nil
	}
	return found(s.Meter.Overview(r.Context())), nil
}

// ParseRepository reports whether an overview is to measure the repository.
func ParseRepository(query url.Values) (bool, error) {
	var c checker
	measure := query.Get("repository") == "" || c.flag(query, "repository")
	return measure, c.err
}

// AddPublicRoutes adds those that need no key.
func AddPublicRoutes(router *mux.Router) {
	router.HandleFunc("/health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }).Methods("GET")
	router.HandleFunc("/openapi.yaml", serveOpenAPI).Methods("GET")
	router.PathPrefix(page.Path).Handler(page.Handler()).Methods("GET")
	for _, path := range []string{"/", strings.TrimSuffix(page.Path, "/")} {
		router.Handle(path, http.RedirectHandler(page.Path, http.StatusFound)).Methods("GET")
	}
}

func serveOpenAPI(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/yaml")
	_, _ = io.WriteString(w, api.OpenAPI()) // fails only if the client has left
}

// missingFeatures are by the first segment of their routes.
var missingFeatures = map[string]string{
	"volumes": "volumes", "volumecontent": "volumes", "secrets": "secrets", "teams": "teams",
}

// noRoute never answers 404, which the SDKs would take for a sandbox or template that is gone.
func noRoute(r *http.Request) (reply, error) {
	first, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	if feature := missingFeatures[first]; feature != "" {
		return reply{}, fault.New(fault.ErrUnsupported, "%s are not supported by this node", feature)
	}
	return reply{}, fault.New(fault.ErrUnsupported, "this node has no route %s %.200s", r.Method, r.URL.EscapedPath())
}

type endpoint struct {
	method, path string
	serve        route
}

func (s *Service) add(router *mux.Router, endpoints []endpoint) {
	for _, e := range endpoints {
		router.Handle(e.path, s.handle(e.serve)).Methods(e.method)
	}
}

func (s *Service) handle(serve route) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, maxBody)
		var out reply
		err := Authenticate(r, s.APIKey)
		// What members send each other, and what no route takes, has no fields of the API.
		if err == nil && mux.CurrentRoute(r) != nil && !strings.HasPrefix(r.URL.Path, "/cluster/") {
			err = Vet(w, r, s.Log)
		}
		if err == nil {
			out, err = s.once(r, serve)
		}
		if err != nil {
			WriteError(w, s.describe(r, err))
			return
		} else if out.raw != nil {
			out.raw(w)
			return
		}
		if out.nextToken != "" {
			w.Header().Set(api.HeaderNextToken, out.nextToken)
		}
		if out.sandboxID != "" {
			w.Header().Set(api.HeaderAgentENVID, out.sandboxID)
		}
		if out.timing != "" {
			w.Header().Set(api.HeaderTiming, out.timing)
		}
		WriteJSON(w, out.status, out.body)
	})
}

// Authenticate checks a request's API key.
func Authenticate(r *http.Request, apiKey string) error {
	key := r.Header.Get(api.HeaderAPIKey)
	if bearer, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok && key == "" && r.URL.Path == "/metrics" {
		key = bearer // as Prometheus sends it
	}
	if key == "" {
		return &api.Error{Code: http.StatusUnauthorized, Message: "no API key: send it in the X-API-Key header"}
	}
	got, want := sha256.Sum256([]byte(key)), sha256.Sum256([]byte(apiKey))
	if subtle.ConstantTimeCompare(got[:], want[:]) != 1 {
		return &api.Error{Code: http.StatusUnauthorized, Message: "wrong API key"}
	}
	return nil
}

var statuses = []struct {
	class  error
	status int
}{
	{fault.ErrInvalid, http.StatusBadRequest},
	{fault.ErrNotFound, http.StatusNotFound},
	{fault.ErrConflict, http.StatusConflict},
	{fault.ErrUnsupported, http.StatusNotImplemented},
	{fault.ErrFull, http.StatusTooManyRequests},
	{fault.ErrBusy, http.StatusServiceUnavailable},
	{blockd.ErrDied, http.StatusServiceUnavailable},
	{syscall.ENOSPC, http.StatusServiceUnavailable},
}

func (s *Service) describe(r *http.Request, err error) *api.Error { return Describe(s.Log, r, err) }

// Describe gives an error its status, and logs those that are the service's fault.
func Describe(log *slog.Logger, r *http.Request, err error) *api.Error {
	if errors.Is(err, machine.ErrIncompatible) {
		return &api.Error{Code: http.StatusBadRequest, Reason: cluster.Incompatible, Message: err.Error()}
	}
	if described, ok := errors.AsType[*api.Error](err); ok {
		return described
	}
	for _, known := range statuses {
		if errors.Is(err, known.class) {
			return &api.Error{Code: known.status, Message: err.Error()}
		}
	}
	if !errors.Is(err, context.Canceled) {
		log.Error("request failed", "method", r.Method, "path", r.URL.EscapedPath(), "error", err)
	}
	return &api.Error{Code: http.StatusInternalServerError, Message: err.Error()}
}

// WriteError sends an error as JSON.
func WriteError(w http.ResponseWriter, e *api.Error) {
	w.Header().Set(api.HeaderRefusal, "true")
	switch e.Code {
	case http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusTooManyRequests:
		w.Header().Set("Retry-After", strconv.Itoa(2+rand.IntN(4))) // so that a burst does not return as one
	}
	WriteJSON(w, e.Code, e)
}

// WriteJSON sends a body, unless it is nil.
func WriteJSON(w http.ResponseWriter, status int, body any) {
	if body == nil {
		w.WriteHeader(status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client has left
}
