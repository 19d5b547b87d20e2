// Package config finds out which node to talk to, and keeps the answer in a file.
package config

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/pelletier/go-toml/v2"

	"aenv/internal/textfile"
)

// LocalURL is where a node listens unless it is told otherwise.
const LocalURL = "http://127.0.0.1:8000"

const version = 1

// Node says how to reach a node.
type Node struct {
	URL        string `toml:"url"`
	APIKey     string `toml:"api_key"`
	SandboxURL string `toml:"sandbox_url,omitempty"` // the proxy, if it is not at URL
	CAFile     string `toml:"ca_file,omitempty"`
	// KeySource names where APIKey came from.
	KeySource string `toml:"-"`
}

type file struct {
	Version int `toml:"version"` // AgentENV's files have none
	Node
}

// Path is where the saved settings are.
func Path() (string, error) {
	dir, err := os.UserConfigDir()
	return filepath.Join(dir, "aenv", "credentials"), err
}

// Load reads the saved settings, which are empty if there is no file.
func Load() (Node, error) {
	path, err := Path()
	if err != nil {
		return Node{}, nil //nolint:nilerr // a user without a home has saved nothing
	}
	text, err := textfile.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Node{}, nil
	} else if err != nil {
		return Node{}, err
	}
	var f file
	err = toml.NewDecoder(strings.NewReader(text)).DisallowUnknownFields().Decode(&f)
	if f.Version > version {
		return Node{}, fmt.Errorf("%s has version %d, which needs a newer aenv", path, f.Version)
	}
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return Node{}, fmt.Errorf("%s:%d: unknown key %q; the keys are url, api_key, sandbox_url and ca_file",
			path, line, strings.Join(unknown.Errors[0].Key(), "."))
	}
	if malformed, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := malformed.Position()
		return Node{}, fmt.Errorf(`%s:%d: %w; a line looks like url = "%s"`, path, line, err, LocalURL)
	}
	if err != nil {
		return Node{}, fmt.Errorf("%s: %w", path, err)
	}
	if f.CAFile != "" && !filepath.IsAbs(f.CAFile) {
		f.CAFile = filepath.Join(filepath.Dir(path), f.CAFile)
	}
	f.KeySource = path
	return f.Node, nil
}

// Save replaces the saved settings in one step, with a file that only its owner reads.
func Save(n Node) (path string, err error) {
	if n.CAFile != "" {
		if n.CAFile, err = filepath.Abs(n.CAFile); err != nil {
			return "", err
		}
	}
	text, err := toml.Marshal(file{version, n})
	if err != nil {
		return "", err
	}
	if path, err = Path(); err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	f, err := renameio.TempFile(filepath.Dir(path), path) // for its owner alone, whatever the old one was
	if err != nil {
		return "", err
	}
	defer f.Cleanup() //nolint:errcheck // the first error says more
	if _, err := f.Write(text); err != nil {
		return "", err
	}
	return path, f.CloseAtomicallyReplace()
}

// Merge lets flags win over E2B's variables, and those over what was saved.
// What belongs to one node is not used for another: a saved key goes only to
// the URL that it was saved with.
func Merge(flags, saved Node) (Node, error) {
	flags.KeySource = "--api-key"
	env := Node{URL: os.Getenv("E2B_API_URL"), APIKey: os.Getenv("E2B_API_KEY"), SandboxURL: os.Getenv("E2B_SANDBOX_URL"), KeySource: "E2B_API_KEY"}
	n := Node{URL: tidy(cmp.Or(flags.URL, env.URL, saved.URL, LocalURL))}
	if tidy(cmp.Or(saved.URL, LocalURL)) != n.URL {
		saved = Node{}
	}
	if env.URL != "" && tidy(env.URL) != n.URL {
		env.SandboxURL = ""
	}
	for _, source := range []Node{saved, env, flags} {
		if key := strings.TrimSpace(source.APIKey); key != "" {
			n.APIKey, n.KeySource = key, source.KeySource
		}
		n.SandboxURL, n.CAFile = tidy(cmp.Or(source.SandboxURL, n.SandboxURL)), cmp.Or(source.CAFile, n.CAFile)
	}
	return n, cmp.Or(checkURL("the node's URL", n.URL), checkURL("the sandbox URL", cmp.Or(n.SandboxURL, n.URL)))
}

func tidy(address string) string { return strings.TrimRight(strings.TrimSpace(address), "/") }

func checkURL(what, address string) error {
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.RawQuery != "" || u.Fragment != "" {
		return fmt.Errorf("%s must look like %s or https://HOST, not %q", what, LocalURL, address)
	}
	return nil
}

// TLS trusts the authorities in CAFile alone. It is nil if there is no such file.
func (n Node) TLS() (*tls.Config, error) {
	if n.CAFile == "" {
		return nil, nil
	}
	pem, err := textfile.Read(n.CAFile)
	if err != nil {
		return nil, fmt.Errorf("the certificate authority: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM([]byte(pem)) {
		return nil, fmt.Errorf("%s holds no certificate in PEM form", n.CAFile)
	}
	return &tls.Config{RootCAs: roots}, nil
}
