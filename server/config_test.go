package server

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func load(t *testing.T, text string, env map[string]string) (Config, error) {
	path := filepath.Join(t.TempDir(), "node.toml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return LoadConfig(path, func(name string) string { return env[name] })
}

func TestEnvironmentBeatsFileBeatsDefaults(t *testing.T) {
	c, err := load(t, "\ufefflisten = ':1'\r\napi_key = 'file'\r\n[sandbox]\r\nauto_pause_retention = '2d'\r\n[storage]\r\ncache_size = '1.5 GiB'\r\nstaging_size = 4096\r\n",
		map[string]string{"AENV_API_KEY": "env"})
	require.NoError(t, err)
	want := DefaultConfig()
	want.Listen, want.APIKey, want.Sandbox.AutoPauseRetention.Duration = ":1", "env", 48*time.Hour
	want.Storage.CacheSize, want.Storage.StagingSize = 3<<29, 4096
	require.Equal(t, want, c)
}

func TestAFileInUTF16(t *testing.T) {
	c, err := load(t, "\xff\xfe"+strings.Join(strings.Split("listen = ':1'\r\n", ""), "\x00")+"\x00", nil)
	require.NoError(t, err)
	require.Equal(t, ":1", c.Listen)
}

func TestTheFileIsOptionalOnlyInTheHome(t *testing.T) {
	env := map[string]string{"AENV_HOME": t.TempDir()}
	getenv := func(name string) string { return env[name] }
	c, err := LoadConfig("", getenv)
	require.NoError(t, err)
	require.Equal(t, "127.0.0.1:8000", c.Listen)
	env["AENV_CONFIG"] = "missing.toml"
	_, err = LoadConfig("", getenv)
	require.ErrorContains(t, err, "missing.toml")
}

func TestBadSettingsAreNamed(t *testing.T) {
	for text, cause := range map[string]string{
		"\n[sandbox]\nmemroy_mb = 1":            "node.toml:3: unknown key sandbox.memroy_mb",
		"listen = 127.0.0.1:8000":               "node.toml:1",
		"listen = '8000'":                       "listen must be HOST:PORT",
		"[sandbox]\ncpus = 'two'":               "node.toml:2: sandbox.cpus must be a whole number",
		"[registry]\nmirrors = 'a'":             "registry.mirrors must be a list",
		"listen = 8000":                         "listen must be text in quotes",
		"runtime = qemu":                        "text needs quotes",
		"\ufeffruntime = “qemu”":                "node.toml:1: unexpected character U+201C",
		"# é\r\nruntime =\u00a0'qemu'":          "node.toml:2: unexpected character U+00A0",
		"[sandbox]\ncpus = 0":                   "sandbox.cpus",
		"[sandbox]\nmemory_mb = 1023":           "sandbox.memory_mb",
		"[sandbox]\nauto_pause_retention = 7":   "duration",
		"[sandbox]\nauto_pause_retention = '7'": "not a duration",
		"[sandbox]\nstart_timeout = '-1s'":      "not a duration",
		"[sandbox]\nstart_timeout = '0s'":       "above zero",
		"[storage]\ncache_size = '1,5GB'":       "not a size",
		"[storage]\ncache_size = -1":            "negative",
		"domain = 'caf\xe9'":                    "UTF-8",
	} {
		_, err := load(t, text, nil)
		require.ErrorContains(t, err, cause, text)
	}
}
