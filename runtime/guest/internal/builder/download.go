package builder

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"

	"aenv/internal/buildstep"
)

func nameOf(parts ...any) string { return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, parts...))) }

// fetchAll prints one line that changes with the content of any download.
func (j *job) fetchAll() error {
	var sums []any
	for _, d := range j.Downloads() {
		_, sum, err := j.fetch(d)
		if err != nil {
			return err
		}
		sums = append(sums, sum)
	}
	_, err := fmt.Println(nameOf(sums...))
	return err
}

// fetch returns a directory that holds the file. It gives a digest unless the file was there already.
func (j *job) fetch(d buildstep.Download) (dir string, sum digest.Digest, err error) {
	if dir = filepath.Join(downloadDir, nameOf(d)); exists(dir) {
		return dir, "", nil
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(j.Roots)
	request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, d.URL, nil)
	if err != nil {
		return "", "", err
	}
	resp, err := (&http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}).Do(request)
	if err != nil {
		return "", "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode >= http.StatusBadRequest {
		return "", "", fmt.Errorf("%s answers %s", request.URL.Redacted(), resp.Status)
	} else if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", "", err
	}
	file, err := os.OpenFile(filepath.Join(dir, filepath.Base(d.Name)), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return "", "", err
	}
	algorithm := digest.SHA256
	if d.Checksum != "" {
		algorithm = digest.Digest(d.Checksum).Algorithm()
	}
	sum, err = algorithm.FromReader(io.TeeReader(resp.Body, file))
	if err = errors.Join(err, file.Close()); err == nil && d.Checksum != "" && d.Checksum != sum.String() {
		err = fmt.Errorf("%s has the checksum %s, and not %s", request.URL.Redacted(), sum, d.Checksum)
	}
	modified, unknown := http.ParseTime(resp.Header.Get("Last-Modified"))
	if unknown != nil {
		modified = time.Unix(0, 0)
	}
	return dir, sum, errors.Join(err, os.Chtimes(file.Name(), modified, modified))
}
