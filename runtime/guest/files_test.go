//go:build linux

package guest_test

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func (s *sandbox) put(query string, body io.Reader, headers ...string) (int, string) {
	return s.rest("POST", "/files?"+query, body, append([]string{"Content-Type", "application/octet-stream"}, headers...)...)
}

// form makes a multipart body of file names and contents in turn.
func (s *sandbox) form(files ...string) (body *bytes.Buffer, contentType string) {
	body = &bytes.Buffer{}
	w := multipart.NewWriter(body)
	for i := 0; i < len(files); i += 2 {
		part, err := w.CreateFormFile("file", files[i])
		require.NoError(s, err)
		_, err = io.WriteString(part, files[i+1])
		require.NoError(s, err)
	}
	require.NoError(s, w.Close())
	return body, w.FormDataContentType()
}

func noise(size int) string {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return string(b)
}

func TestMultipartUpload(t *testing.T) {
	s := start(t)
	big := noise(1 << 20)
	body, kind := s.form("deep/er/a ü.txt", big, s.home+"/empty", "")
	status, reply := s.put("", body, "Content-Type", kind)
	require.Equal(t, 200, status, reply)
	require.JSONEq(t, fmt.Sprintf(`[{"name":"a ü.txt","type":"file","path":"%s/deep/er/a ü.txt"},{"name":"empty","type":"file","path":"%[1]s/empty"}]`, s.home), reply)
	require.True(t, big == s.read(s.home+"/deep/er/a ü.txt"))
	require.Subset(t, s.stat("empty"), object{"owner": "user", "group": "user", "permissions": "-rw-r--r--"})
	require.Equal(t, "user", s.stat("deep")["owner"])

	body, kind = s.form("ignored", "short")
	s.put("path="+url.QueryEscape("deep/er/a ü.txt"), body, "Content-Type", kind)
	require.Equal(t, "short", s.read(s.home+"/deep/er/a ü.txt"))

	body, kind = s.form("a%22b%0Ac%20d%10", "escaped")
	s.put("", body, "Content-Type", kind)
	require.Equal(t, "escaped", s.read(s.home+"/a\"b\nc%20d%10"))

	body, kind = s.form("a", "1", "b", "2")
	status, _ = s.put("path=one", body, "Content-Type", kind)
	require.Equal(t, 400, status)
	body, kind = s.form("cut", big)
	status, _ = s.put("", io.LimitReader(body, 5000), "Content-Type", kind)
	require.Equal(t, 400, status)
}

func TestGzipUploadAndRangedDownload(t *testing.T) {
	s := start(t)
	content := noise(3 << 20)
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := io.WriteString(w, content)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	status, _ := s.put("path=file", io.LimitReader(bytes.NewReader(packed.Bytes()), 1000), "Content-Encoding", "gzip")
	require.Equal(t, 400, status)
	status, _ = s.put("path=file", &packed, "Content-Encoding", "gzip")
	require.Equal(t, 200, status)

	_, body := s.rest("GET", "/files?path=file", nil)
	require.True(t, content == body)
	status, body = s.rest("GET", "/files?path=file", nil, "Range", "bytes=10-19")
	require.Equal(t, 206, status)
	require.Equal(t, content[10:20], body)
	_, body = s.rest("GET", "/files?path=/proc/version", nil)
	require.Equal(t, s.read("/proc/version"), body)
}

func TestBadFileRequests(t *testing.T) {
	s := start(t)
	require.NoError(t, syscall.Mkfifo(s.home+"/fifo", 0o644))
	for query, want := range map[string]int{"path=missing": 404, "path=fifo/x": 404, "path=.": 400, "path=fifo": 400, "path=x&username=ghost": 401} {
		status, body := s.rest("GET", "/files?"+query, nil)
		require.Equal(t, want, status, query)
		require.Contains(t, body, fmt.Sprintf(`{"code":%d,"message":"`, want))
	}
	for query, want := range map[string]int{"": 400, "path=.": 400, "path=fifo": 400, "path=fifo/x": 400, "path=x&username=ghost": 401} {
		status, _ := s.put(query, strings.NewReader("x"))
		require.Equal(t, want, status, query)
	}
	for name, value := range map[string]string{
		"Content-Type": "text/plain", "Content-Encoding": "br", "X-Metadata-": "x", "X-Metadata-A": "ü", "X-Metadata-B": strings.Repeat("x", 4000),
	} {
		status, _ := s.put("path=x", strings.NewReader("x"), name, value)
		require.Equal(t, 400, status, name)
	}
	require.NoFileExists(t, s.home+"/x")
}

func TestFullDisk(t *testing.T) {
	s := start(t)
	if err := syscall.Mount("tmpfs", s.home, "tmpfs", 0, "size=64k"); err != nil {
		t.Skipf("SKIPPED: needs the right to mount a small file system: %v", err)
	}
	defer func() { require.NoError(t, syscall.Unmount(s.home, syscall.MNT_DETACH)) }()
	status, body := s.put("path=big", strings.NewReader(noise(16<<20)))
	require.Equal(t, 507, status)
	require.Contains(t, body, "no space left")
}

func TestMetadata(t *testing.T) {
	s := start(t)
	if err := syscall.Setxattr(s.home, "user.probe", nil, 0); err != nil {
		t.Skipf("SKIPPED: the temporary directory has no extended attributes: %v", err)
	}
	_, reply := s.put("path=f", strings.NewReader("x"), "X-Metadata-Author", "Ann B", "X-Metadata-Old", "1")
	require.Contains(t, reply, `"metadata":{"author":"Ann B","old":"1"}`)
	require.NoError(t, syscall.Setxattr(s.home+"/f", "user.other", []byte("kept"), 0))
	require.Equal(t, object{"author": "Ann B", "old": "1"}, s.stat("f")["metadata"])

	s.put("path=f", strings.NewReader("y"), "X-Metadata-New", "2")
	require.Equal(t, object{"new": "2"}, s.stat("f")["metadata"])
	for _, name := range []string{"user.other", "user.e2b.new"} {
		_, err := syscall.Getxattr(s.home+"/f", name, nil)
		require.NoError(t, err)
	}
}

func TestSignatures(t *testing.T) {
	s := start(t)
	sign := func(parts ...string) string {
		sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
		return "&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	// The header would name an unknown user if it counted.
	status, reply := s.put("path=f"+sign("f", "write", "", token), strings.NewReader("x"), append(as("ghost"), "X-Access-Token", "")...)
	require.Equal(t, 200, status, reply)

	future, past := fmt.Sprint(time.Now().Unix()+3600), fmt.Sprint(time.Now().Unix()-10)
	const wrong = `{"code":401,"message":"invalid signature"}` + "\n"
	for query, want := range map[string]string{
		sign("f", "read", "", token):                                             "x",
		"&username=user" + sign("f", "read", "user", token):                      "x",
		"&signature_expiration=" + future + sign("f", "read", "", token, future): "x",
		"&signature_expiration=" + past + sign("f", "read", "", token, past):     `{"code":401,"message":"signature is already expired"}` + "\n",
		"&signature_expiration=" + future + sign("f", "read", "", token, past):   wrong,
		"&username=root" + sign("f", "read", "", token):                          wrong,
		sign("f", "write", "", token):                                            wrong,
		sign("g", "read", "", token):                                             wrong,
	} {
		_, body := s.rest("GET", "/files?path=f"+query, nil, "X-Access-Token", "")
		require.Equal(t, want, body, query)
	}
}
