// Package osstest runs a real S3 server, versitygw, on loopback for tests and
// benchmarks, and a proxy in front of it that counts requests and injects faults.
package osstest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	// Bucket is the one bucket of a Server.
	Bucket = "aenv"
	// Region is the only region that a Server accepts.
	Region = "us-east-1"
	// Domain is where a Server expects virtual hosts. No DNS knows it.
	Domain = "s3.test"

	startTimeout = time.Minute
	startTries   = 3 // another process can take the port first
)

// ErrNoServer means that versitygw is not installed.
var ErrNoServer = errors.New("AENV_TEST_S3 does not name a versitygw program; `make test` and `make bench` install one")

// All servers of a process take the same credentials.
var accessKey, secretKey = rand.Text(), rand.Text()

// Env returns the variables, as NAME=VALUE, that give the AWS SDK the servers'
// credentials and keep it from any others. Put them after os.Environ.
func Env() []string {
	return []string{
		"AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + secretKey, "AWS_SESSION_TOKEN=",
		"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
		"AWS_PROFILE=", "AWS_DEFAULT_PROFILE=", "AWS_REGION=", "AWS_DEFAULT_REGION=", "AWS_ENDPOINT_URL=", "AWS_ENDPOINT_URL_S3=",
	}
}

// Setenv puts Env into this process, for it and its children.
func Setenv() error {
	for _, pair := range Env() {
		name, value, _ := strings.Cut(pair, "=")
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return nil
}

// Server is a running versitygw.
type Server struct {
	// Addr is its HOST:PORT.
	Addr string
	// Dir holds each object of Bucket as a file under its key, and the server's
	// own files under .sgwtmp.
	Dir string

	stop   context.CancelFunc
	exited chan struct{}
}

// Start runs the program in AENV_TEST_S3 with its data under dir, until Close
// or, on Linux, the end of this process. ctx bounds only the start.
func Start(ctx context.Context, dir string) (s *Server, err error) {
	program := os.Getenv("AENV_TEST_S3")
	if program == "" {
		return nil, ErrNoServer
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	s = &Server{Dir: filepath.Join(dir, "buckets", Bucket)}
	if err := os.MkdirAll(s.Dir, 0o755); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	logPath := filepath.Join(dir, "versitygw.log")
	for range startTries {
		if err = s.start(ctx, program, logPath); err == nil {
			return s, nil
		}
	}
	log, _ := os.ReadFile(logPath) // only adds to the error
	return nil, fmt.Errorf("start %s: %w\n%s", program, err, log)
}

func (s *Server) start(ctx context.Context, program, logPath string) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.Addr = listener.Addr().String()
	listener.Close()
	log, err := os.Create(logPath)
	if err != nil {
		return err
	}
	defer log.Close()

	health := "/health-" + rand.Text() // that no other server answers
	life, stop := context.WithCancel(context.Background())
	cmd := exec.CommandContext(life, program, "--port", s.Addr, "--region", Region, "--virtual-domain", Domain,
		"--health", health, "--keep-alive", "--quiet", "posix", filepath.Dir(s.Dir))
	cmd.Env = []string{"ROOT_ACCESS_KEY=" + accessKey, "ROOT_SECRET_KEY=" + secretKey}
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // an interrupted caller may still need it
	dieWithParent(cmd.SysProcAttr)
	s.stop, s.exited = stop, make(chan struct{})
	var runErr error
	go func() {
		runtime.LockOSThread() // the parent that it dies with is this thread
		defer close(s.exited)
		runErr = cmd.Run()
	}()
	for !answers(ctx, "http://"+s.Addr+health) {
		select {
		case <-s.exited:
			s.Close()
			return errors.Join(errors.New("it has exited"), runErr)
		case <-ctx.Done():
			s.Close()
			return ctx.Err()
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

func answers(ctx context.Context, url string) bool {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return false
	}
	req.Close = true
	resp, err := new(http.Transport).RoundTrip(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return err == nil && resp.StatusCode == http.StatusOK
}

// Location returns the location of a prefix in Bucket. Parameters can be added with &.
func (s *Server) Location(prefix string) string { return location(s.Addr, prefix) }

func location(addr, prefix string) string {
	return fmt.Sprintf("s3://%s/%s?region=%s&endpoint=http://%s", Bucket, prefix, Region, addr)
}

// Close ends the server, and leaves its data.
func (s *Server) Close() {
	s.stop()
	<-s.exited
}

// New starts a server and a proxy for the length of a test, or skips the test if
// there is no versitygw. It calls Setenv, and does not undo that.
func New(t testing.TB) (*Server, *Proxy) {
	t.Helper()
	s, err := Start(t.Context(), t.TempDir())
	if errors.Is(err, ErrNoServer) {
		t.Skip("SKIPPED: ", err)
	}
	require.NoError(t, err)
	t.Cleanup(s.Close)
	p, err := NewProxy(s)
	require.NoError(t, err)
	t.Cleanup(p.Close)
	require.NoError(t, Setenv())
	return s, p
}
