package docker

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/containerd/platforms"
	"github.com/gorilla/mux"
	"github.com/moby/moby/api/types/common"
	"github.com/moby/moby/api/types/system"

	"aenv/runtime/guest"
	"aenv/server/api"
)

// The endpoint passes for this release of Docker.
const engineVersion, apiVersion, oldestAPI = "27.5.0", "1.47", "1.24"

// maxBody bounds a request's JSON.
const maxBody = 1 << 20

var versionPrefix = regexp.MustCompile(`^/v1\.\d+/`)

// call is one request. Its handler answers it, or returns an error before it has begun to.
type call struct {
	*Endpoint
	w http.ResponseWriter
	r *http.Request
}

func (e *Endpoint) handler() http.Handler {
	router := mux.NewRouter().SkipClean(true)
	serve := func(handle func(call) error) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			c := call{e, w, r}
			if err := handle(c); err != nil {
				_ = c.answer(statusOf(err), common.ErrorResponse{Message: messageOf(err)})
			}
		}
	}
	for route, handle := range map[string]func(call) error{
		"GET,HEAD /_ping": call.ping, "GET /version": call.version, "GET /info": call.info,

		"GET /images/json": call.listImages, "GET /images/{image:.+}/json": call.inspectImage, "GET /images/{image:.+}/history": call.imageHistory,
		"POST /images/{image:.+}/tag": call.tagImage, "DELETE /images/{image:.+}": call.removeImage,
		"POST /images/create": call.pull, "POST /build": call.build, "POST /commit": call.commit,

		"POST /containers/create": call.create, "GET /containers/json": call.list, "GET /containers/{id:.+}/json": withBox(call.inspect),
		"POST /containers/{id}/start": withBox(call.start), "POST /containers/{id}/restart": withBox(call.restart),
		"POST /containers/{id}/stop": withBox(call.stop), "POST /containers/{id}/kill": withBox(call.kill),
		"POST /containers/{id}/pause": withBox(call.pause), "POST /containers/{id}/unpause": withBox(call.unpause),
		"POST /containers/{id}/wait": withBox(call.wait), "DELETE /containers/{id}": withBox(call.remove),
		"POST /containers/{id}/attach": withBox(call.attach), "GET /containers/{id}/logs": withBox(call.logs), "POST /containers/{id}/resize": withBox(call.resize),
		"GET,HEAD /containers/{id}/archive": withBox(call.getArchive), "PUT /containers/{id}/archive": withBox(call.putArchive),

		"POST /containers/{id}/exec": withBox(call.createExec), "POST /exec/{id}/start": withExec(call.startExec),
		"GET /exec/{id}/json": withExec(call.inspectExec), "POST /exec/{id}/resize": withExec(call.resizeExec),

		// `docker inspect` asks for each kind of thing in turn.
		"GET /{kind:volumes|networks|plugins}/{name:.+}": func(c call) error {
			return refuse(http.StatusNotFound, "%s not found: this endpoint has no %s", mux.Vars(c.r)["name"], mux.Vars(c.r)["kind"])
		},
	} {
		methods, path, _ := strings.Cut(route, " ")
		router.Handle(path, serve(handle)).Methods(strings.Split(methods, ",")...)
	}
	router.NotFoundHandler = serve(func(c call) error {
		if c.r.URL.Path == "/session" || c.r.URL.Path == "/grpc" {
			return errBuildKit
		}
		return refuse(http.StatusNotImplemented, "aenv's Docker endpoint does not serve %s %.200s", c.r.Method, c.r.URL.Path)
	})
	router.MethodNotAllowedHandler = router.NotFoundHandler
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Api-Version", apiVersion)
		w.Header().Set("Ostype", "linux")
		r.URL.Path = versionPrefix.ReplaceAllString(r.URL.Path, "/")
		router.ServeHTTP(w, r)
	})
}

func refuse(status int, format string, args ...any) error {
	return &api.Error{Code: status, Message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error  { return refuse(http.StatusBadRequest, format, args...) }
func conflict(format string, args ...any) error { return refuse(http.StatusConflict, format, args...) }

func statusOf(err error) int {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal.Code
	} else if errors.Is(err, guest.ErrGone) {
		return http.StatusConflict
	}
	return http.StatusInternalServerError
}

func messageOf(err error) string {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal.Message
	}
	return err.Error()
}

func isAbsent(err error) bool { return statusOf(err) == http.StatusNotFound }

func (c call) answer(status int, body any) error {
	c.w.Header().Set("Content-Type", "application/json")
	if c.w.WriteHeader(status); body != nil {
		_ = json.NewEncoder(c.w).Encode(body) // the client has left
	}
	return nil
}

// done answers without a body, unless it is given an error.
func (c call) done(status int, err error) error {
	if err == nil {
		c.w.WriteHeader(status)
	}
	return err
}

func (c call) flush() { _ = http.NewResponseController(c.w).Flush() }

func (c call) query(name string) string { return c.r.URL.Query().Get(name) }

func (c call) flag(name string) bool {
	return !slices.Contains([]string{"", "0", "no", "false", "none"}, strings.ToLower(c.query(name)))
}

// decode reads the body, which may be empty, into each of the targets.
func (c call) decode(targets ...any) error {
	body, err := io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, maxBody))
	for _, target := range targets {
		if err == nil && len(body) > 0 {
			err = json.Unmarshal(body, target)
		}
	}
	if err != nil {
		return invalid("the request's body: %v", err)
	}
	return nil
}

func (c call) ping() error {
	c.w.Header().Set("Builder-Version", "1")
	_, _ = io.WriteString(c.w, "OK")
	return nil
}

func (c call) version() error {
	return c.answer(http.StatusOK, system.VersionResponse{
		Platform: system.PlatformInfo{Name: "aenv"}, Version: engineVersion, APIVersion: apiVersion, MinAPIVersion: oldestAPI,
		Os: "linux", Arch: runtime.GOARCH, GoVersion: runtime.Version(),
	})
}

func (c call) info() error {
	arch, err := c.architecture()
	if err != nil {
		return err
	}
	info := system.Info{
		Name: "aenv", ServerVersion: engineVersion, OperatingSystem: "aenv", OSType: "linux", Driver: "aenv", LoggingDriver: logDriver,
		Architecture: cmp.Or(map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[arch], arch), IndexServerAddress: hubLogin,
	}
	info.Swarm.LocalNodeState, info.Containers = "inactive", len(c.all())
	return c.answer(http.StatusOK, info)
}

func (c call) architecture() (string, error) {
	c.mu.Lock()
	arch := c.arch
	c.mu.Unlock()
	if arch != "" {
		return arch, nil
	}
	nodes, err := c.Node.Nodes(c.r.Context())
	if len(nodes) == 0 {
		return "", cmp.Or(err, errors.New("the cluster has no node"))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.arch = nodes[0].MachineInfo.CPUArchitecture
	return c.arch, nil
}

// checkPlatform refuses a request for another platform than the nodes'.
func (c call) checkPlatform() error {
	asked := c.query("platform")
	if asked == "" || asked == "linux" {
		return nil
	}
	arch, err := c.architecture()
	if p, malformed := platforms.Parse(asked); err == nil && (malformed != nil || p.OS != "linux" || p.Architecture != arch) {
		return invalid("the platform %.80q is not the node's, linux/%s", asked, arch)
	}
	return err
}

// filters reads the parameter of that name, in either of its forms.
func (c call) filters(known ...string) (map[string][]string, error) {
	text, lists := []byte(cmp.Or(c.query("filters"), "{}")), map[string][]string{}
	if sets := map[string]map[string]bool{}; json.Unmarshal(text, &sets) == nil {
		for name, set := range sets {
			for value := range set {
				lists[name] = append(lists[name], value)
			}
		}
	} else if err := json.Unmarshal(text, &lists); err != nil {
		return nil, invalid("filters: %v", err)
	}
	for name := range lists {
		if !slices.Contains(known, name) {
			return nil, invalid("invalid filter %.40q: this endpoint has %s", name, strings.Join(known, ", "))
		}
	}
	return lists, nil
}
