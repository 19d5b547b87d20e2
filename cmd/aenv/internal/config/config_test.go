package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// home gives the test a user of its own, and returns the path of their file.
func home(t *testing.T) string {
	for _, name := range []string{"XDG_CONFIG_HOME", "E2B_API_URL", "E2B_API_KEY", "E2B_SANDBOX_URL"} {
		t.Setenv(name, "")
	}
	t.Setenv("HOME", t.TempDir())
	path, err := Path()
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	return path
}

func TestSaveAndLoad(t *testing.T) {
	path := home(t)
	n, err := Load()
	require.NoError(t, err)
	require.Zero(t, n)

	require.NoError(t, os.WriteFile(path, []byte("damaged"), 0o644))
	want := Node{URL: "https://node.example", APIKey: `k"'\`, SandboxURL: "https://node.example:8001", CAFile: "/ca.pem", KeySource: path}
	_, err = Save(want)
	require.NoError(t, err)
	n, err = Load()
	require.NoError(t, err)
	require.Equal(t, want, n)
	info, err := os.Stat(path)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestLoadEditedFiles(t *testing.T) {
	path := home(t)
	load := func(text string) (Node, error) {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return Load()
	}
	n, err := load("\ufeffurl = \"http://a\"\r\napi_key = 'k'\r\nca_file = 'ca.pem'\r\n")
	require.NoError(t, err)
	require.Equal(t, Node{URL: "http://a", APIKey: "k", CAFile: filepath.Join(filepath.Dir(path), "ca.pem"), KeySource: path}, n)

	for text, want := range map[string]string{
		"url = 'http://a'\napikey = 'secret'": `credentials:2: unknown key "apikey"`,
		"\nurl = http://a":                    "credentials:2: ",
		"version = 2\nnew = 1":                "needs a newer aenv",
	} {
		_, err := load(text)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "secret")
	}
}

func TestMerge(t *testing.T) {
	saved := Node{URL: "https://saved", APIKey: "saved", SandboxURL: "https://saved:1", CAFile: "ca", KeySource: "file"}
	for name, c := range map[string]struct{ flags, env, saved, want Node }{
		"nothing":             {want: Node{URL: LocalURL}},
		"saved":               {saved: saved, want: saved},
		"the same node":       {saved: saved, env: Node{URL: "https://saved/"}, want: saved},
		"another node":        {saved: saved, env: Node{URL: "http://env"}, want: Node{URL: "http://env"}},
		"another key":         {saved: Node{APIKey: "saved"}, env: Node{APIKey: "env\r"}, want: Node{URL: LocalURL, APIKey: "env", KeySource: "E2B_API_KEY"}},
		"flags over the rest": {Node{URL: "http://flag", APIKey: "flag"}, Node{URL: "http://env", APIKey: "env", SandboxURL: "http://env:1"}, saved, Node{URL: "http://flag", APIKey: "flag", KeySource: "--api-key"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("E2B_API_URL", c.env.URL)
			t.Setenv("E2B_API_KEY", c.env.APIKey)
			t.Setenv("E2B_SANDBOX_URL", c.env.SandboxURL)
			got, err := Merge(c.flags, c.saved)
			require.NoError(t, err)
			require.Equal(t, c.want, got)
		})
	}
	for _, address := range []string{"node:8000", "127.0.0.1:8000", "ftp://node", "http://", "http://node?x"} {
		_, err := Merge(Node{URL: address}, Node{})
		require.ErrorContains(t, err, "must look like", address)
	}
}
