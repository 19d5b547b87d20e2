package distribution

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry"
	rt "aenv/blockdev/registry/registrytest"
)

// fixture is a registry that holds one blob.
type fixture struct {
	*rt.Registry
	t    *testing.T
	data []byte
	desc v1.Descriptor
}

func newFixture(t *testing.T, start func(testing.TB) *rt.Registry) *fixture {
	f := &fixture{Registry: start(t), t: t, data: make([]byte, 1<<20)}
	t.Setenv("DOCKER_CONFIG", f.DockerConfig(t))
	_, _ = rand.NewChaCha8([32]byte{}).Read(f.data)
	f.desc.Digest, f.desc.Size, _ = v1.SHA256(bytes.NewReader(f.data))
	pusher, err := f.open().Pusher()
	require.NoError(t, err)
	require.False(t, pusher.Has(t.Context(), f.desc))
	require.NoError(t, pusher.Upload(t.Context(), f.desc, nil, func() io.ReadCloser { return io.NopCloser(bytes.NewReader(f.data)) }))
	require.True(t, pusher.Has(t.Context(), f.desc))
	return f
}

func (f *fixture) open(mirrors ...string) *Repository {
	r, err := Open(f.Host+"/test", registry.Options{Mirrors: mirrors})
	require.NoError(f.t, err)
	return r
}

func (f *fixture) blob(mirrors ...string) *Blob {
	return f.open(mirrors...).Blob(f.desc.Digest, f.desc.Size)
}

func (f *fixture) read(b *Blob) error {
	got := make([]byte, 1000)
	err := b.ReadAt(f.t.Context(), got, 5000)
	if err == nil {
		require.Equal(f.t, f.data[5000:6000], got)
	}
	return err
}

func (f *fixture) onBlobs(fault rt.Fault) {
	f.Inject(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if rt.IsBlobRead(r) {
			fault(w, r, next)
		} else {
			next.ServeHTTP(w, r)
		}
	})
}

// cutAfter breaks the connection after n bytes of the body.
func cutAfter(n int, w http.ResponseWriter, r *http.Request, next http.Handler) {
	answer := httptest.NewRecorder()
	next.ServeHTTP(answer, r)
	for key, values := range answer.Header() {
		w.Header()[key] = values
	}
	w.WriteHeader(answer.Code)
	_, _ = w.Write(answer.Body.Bytes()[:min(n, answer.Body.Len())])
}

func TestCutDownload(t *testing.T) {
	f := newFixture(t, rt.New)
	download := func() ([]byte, error) {
		body := f.blob().Download(t.Context())
		defer body.Close()
		return io.ReadAll(body)
	}
	f.onBlobs(func(w http.ResponseWriter, r *http.Request, next http.Handler) { cutAfter(100_000, w, r, next) })
	got, err := download()
	require.NoError(t, err)
	require.True(t, bytes.Equal(f.data, got))
	require.Equal(t, f.desc.Size, f.Traffic().ReadBytes, "bytes were fetched twice")

	f.onBlobs(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		limit := 100_000
		if r.Header.Get("Range") != "" {
			limit = len(f.data)
		}
		r.Header.Del("Range")
		cutAfter(limit, w, r, next)
	})
	got, err = download()
	require.NoError(t, err, "a registry that ignores ranges")
	require.True(t, bytes.Equal(f.data, got))

	f.onBlobs(func(w http.ResponseWriter, r *http.Request, next http.Handler) { cutAfter(0, w, r, next) })
	_, err = download()
	require.ErrorContains(t, err, "keeps breaking at byte 0")

	f.onBlobs(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		_, _ = w.Write(make([]byte, len(f.data)))
	})
	_, err = download()
	require.ErrorContains(t, err, "does not match its digest")
}

func TestRangesAreChecked(t *testing.T) {
	f := newFixture(t, rt.New)
	for want, header := range map[string]string{"does not serve ranges": "", "Content-Range": "bytes=0-999"} {
		f.onBlobs(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			r.Header.Set("Range", header)
			next.ServeHTTP(w, r)
		})
		err := f.read(f.blob())
		require.ErrorContains(t, err, want)
		require.ErrorIs(t, err, ErrPermanent)
	}

	var calls atomic.Int64
	f.onBlobs(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		switch calls.Add(1) {
		case 1:
			w.WriteHeader(http.StatusTooManyRequests)
		case 2:
			cutAfter(10, w, r, next)
		default:
			next.ServeHTTP(w, r)
		}
	})
	require.NoError(t, f.read(f.blob()))
	require.ErrorIs(t, f.read(f.open().Blob(f.desc.Digest, f.desc.Size+1)), ErrPermanent, "a blob of another size")
}

func TestMirrorsOfBlobs(t *testing.T) {
	origin, empty := newFixture(t, rt.New), rt.New(t)
	blob := origin.blob(empty.Host)
	for range 3 {
		require.NoError(t, origin.read(blob))
	}
	require.EqualValues(t, 1, empty.Traffic().Reads, "a mirror that lacks the blob is asked once")

	empty.Inject(func(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) })
	r := origin.open(empty.Host)
	require.NoError(t, origin.read(r.Blob(origin.desc.Digest, origin.desc.Size)))
	require.Equal(t, r.origin(), r.inOrder()[0], "a mirror that is down is still asked first")
	empty.Inject(nil)

	origin.onBlobs(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusNotFound) })
	require.ErrorIs(t, origin.read(blob), ErrPermanent)
	empty.Inject(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusForbidden) })
	err := origin.read(blob)
	require.ErrorContains(t, err, empty.Host)
	require.NotErrorIs(t, err, ErrPermanent, "the mirror may still have it")
}

func TestTokensAndRedirectsAreRenewed(t *testing.T) {
	f := newFixture(t, rt.New)
	var epoch, tokens, redirects, leaks atomic.Int64
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" {
			leaks.Add(1)
		}
		if r.FormValue("signature") != fmt.Sprint(epoch.Load()) {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		w.Header().Set("Content-Range", fmt.Sprint("bytes 5000-5999/", len(f.data)))
		w.WriteHeader(http.StatusPartialContent)
		_, _ = w.Write(f.data[5000:6000])
	}))
	defer store.Close()
	f.Inject(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		switch user, _, _ := r.BasicAuth(); {
		case r.URL.Path == "/token" && user == rt.User:
			tokens.Add(1)
			fmt.Fprintf(w, `{"token": "t%d"}`, epoch.Load())
		case r.Header.Get("Authorization") != fmt.Sprint("Bearer t", epoch.Load()):
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="test"`, f.Host))
			w.WriteHeader(http.StatusUnauthorized)
		default:
			redirects.Add(1)
			http.Redirect(w, r, fmt.Sprint(store.URL, "/?signature=", epoch.Load()), http.StatusTemporaryRedirect)
		}
	})
	blob := f.blob()
	for round := range int64(3) {
		for range 3 {
			require.NoError(t, f.read(blob))
		}
		require.Equal(t, round+1, redirects.Load())
		require.Equal(t, round+1, tokens.Load())
		epoch.Add(1)
	}
	require.Zero(t, leaks.Load(), "the blob store saw credentials")
}

func TestCredentialHelper(t *testing.T) {
	f, dir := newFixture(t, rt.NewPrivate), t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	write := func(name, text string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o700))
	}
	write("config.json", fmt.Sprintf(`{"credHelpers": {%q: "test"}}`, f.Host))
	write("docker-credential-test", "#!/bin/sh\ncat >/dev/null; cat "+dir+"/answer\n")
	write("answer", `{"Username": "tester", "Secret": "expired"}`)
	blob := f.blob()
	err := f.read(blob)
	require.ErrorContains(t, err, "credentials in Docker's config.json")
	require.NotErrorIs(t, err, ErrPermanent)
	require.NotContains(t, err.Error(), "expired")

	write("answer", fmt.Sprintf(`{"Username": %q, "Secret": %q}`, rt.User, rt.Password))
	require.NoError(t, f.read(blob), "the helper was not asked again")
}

// noNetwork stands in for a server without TLS, and notes the schemes that reach it.
type noNetwork struct{ plain atomic.Int64 }

func (n *noNetwork) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme == "https" {
		return nil, http.ErrSchemeMismatch
	}
	n.plain.Add(1)
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("")), Request: r}, nil
}

func TestPlainHTTP(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", new(rt.Registry).DockerConfig(t))
	for _, host := range []string{"registry.invalid", "10.0.0.1:5000"} {
		for _, allowed := range []bool{false, true} {
			var options registry.Options
			if allowed {
				options.PlainHTTP = []string{host}
			}
			r, err := Open(host+"/test", options)
			require.NoError(t, err)
			wire, g := new(noNetwork), r.origin().transport.(guard)
			g.next = wire
			r.origin().transport = g
			_, err = r.origin().login(t.Context())
			require.Equal(t, allowed, wire.plain.Load() > 0)
			if !allowed {
				require.ErrorContains(t, classify(err), "--plain-http")
			}
		}
	}
}

func TestRedirectTargets(t *testing.T) {
	via := []*http.Request{httptest.NewRequest(http.MethodGet, "https://registry.invalid/", nil)}
	for host, allowed := range map[string]bool{"store.invalid": true, "10.0.0.1": true, "127.0.0.1": false, "localhost:80": false, "[fe80::1]": false} {
		require.Equal(t, allowed, checkRedirect(httptest.NewRequest(http.MethodGet, "https://"+host, nil), via) == nil, host)
	}
}
