// Package registrytest starts a real registry on loopback for a test, behind a
// proxy that counts requests and injects faults.
package registrytest

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// The account of a registry from NewPrivate.
const (
	User     = "tester"
	Password = "secret"
	bcrypted = "$2b$04$aZ8wjTBd/fi6bu9GwYaQ1uFvSxr7yGsQDU55juSTyIZ1mR.5mlgkK"
)

const config = `version: 0.1
log: {level: info, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: %[1]q}, delete: {enabled: true}}
http: {net: unix, addr: registry.sock, secret: test}
`

// Fault handles a request in the proxy's place. It may pass it on to next.
type Fault func(w http.ResponseWriter, r *http.Request, next http.Handler)

// Registry is the docker-registry program. Its methods may run concurrently.
type Registry struct {
	// Host is the proxy's HOST:PORT.
	Host string

	fault                             atomic.Pointer[Fault]
	blobReads, blobBytes, uploadBytes atomic.Int64
}

// New starts a registry that asks for no credentials. It ends with the test.
func New(t testing.TB) *Registry { return start(t, false) }

// NewPrivate starts a registry that admits only User, by htpasswd.
func NewPrivate(t testing.TB) *Registry { return start(t, true) }

func start(t testing.TB, private bool) *Registry {
	t.Helper()
	program, err := exec.LookPath("docker-registry")
	if err != nil {
		t.Skip("SKIPPED: no docker-registry on PATH; `make test` installs it")
	}
	dir, err := os.MkdirTemp("", "aenv-registry-") // short, as it holds a socket
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	text := fmt.Sprintf(config, filepath.Join(dir, "data"))
	if private {
		text += "auth: {htpasswd: {realm: test, path: htpasswd}}\n"
		require.NoError(t, os.WriteFile(filepath.Join(dir, "htpasswd"), []byte(User+":"+bcrypted+"\n"), 0o600))
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.yml"), []byte(text), 0o600))
	serve(t, program, dir)

	r := new(Registry)
	proxy := httptest.NewServer(r.proxy(filepath.Join(dir, "registry.sock")))
	t.Cleanup(func() { proxy.CloseClientConnections(); proxy.Close() })
	r.Host = proxy.Listener.Addr().String()
	return r
}

// serve returns once the program listens.
func serve(t testing.TB, program, dir string) {
	cmd := exec.Command(program, "serve", "config.yml")
	cmd.Dir, cmd.Env = dir, []string{"OTEL_TRACES_EXPORTER=none"}
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	defer time.AfterFunc(5*time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
	var said strings.Builder
	for lines := bufio.NewScanner(stderr); !strings.Contains(said.String(), "listening on"); said.WriteString(lines.Text() + "\n") {
		require.True(t, lines.Scan(), "docker-registry did not start:\n%s", &said)
	}
	go func() { _, _ = io.Copy(io.Discard, stderr) }()
}

func (r *Registry) proxy(socket string) http.Handler {
	next := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "registry"})
	next.Transport = &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }}
	next.ErrorLog = log.New(io.Discard, "", 0)
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if strings.Contains(req.URL.Path, "/blobs/uploads/") {
			r.uploadBytes.Add(max(req.ContentLength, 0))
		} else if IsBlobRead(req) {
			r.blobReads.Add(1)
			w = countingWriter{w, &r.blobBytes}
		}
		if fault := r.fault.Load(); fault != nil && *fault != nil {
			(*fault)(w, req, next)
		} else {
			next.ServeHTTP(w, req)
		}
	})
}

// IsBlobRead reports whether a request asks for the bytes of a blob.
func IsBlobRead(r *http.Request) bool {
	return r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/blobs/sha256:")
}

type countingWriter struct {
	http.ResponseWriter
	total *atomic.Int64
}

func (w countingWriter) Write(p []byte) (int, error) {
	w.total.Add(int64(len(p)))
	return w.ResponseWriter.Write(p)
}

func (w countingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// Inject has all further requests go through fault, or through none if it is nil.
func (r *Registry) Inject(fault Fault) { r.fault.Store(&fault) }

// Traffic counts what concerned blobs.
type Traffic struct{ Reads, ReadBytes, UploadedBytes int64 }

// Traffic returns the counts since the last call.
func (r *Registry) Traffic() Traffic {
	return Traffic{r.blobReads.Swap(0), r.blobBytes.Swap(0), r.uploadBytes.Swap(0)}
}

// DockerConfig returns a directory for DOCKER_CONFIG that holds the account.
func (r *Registry) DockerConfig(t testing.TB) string {
	dir, auth := t.TempDir(), base64.StdEncoding.EncodeToString([]byte(User+":"+Password))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), fmt.Appendf(nil, `{"auths": {%q: {"auth": %q}}}`, r.Host, auth), 0o600))
	return dir
}
