package e2e

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// python runs the SDK's interpreter against a node.
func (n *node) python(t *testing.T, args ...string) string {
	t.Helper()
	python := os.Getenv("AENV_TEST_PYTHON")
	if python == "" {
		t.Skip("SKIPPED: the official SDK needs AENV_TEST_PYTHON, which `make test` sets")
	}
	require.Len(t, n.process.Env, 4, "the SDK must never fall back on the hosted service")
	cmd := exec.CommandContext(t.Context(), python, append([]string{"-B"}, args...)...)
	cmd.Dir = "../sdk"
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, "E2B_") })
	cmd.Env = append(cmd.Env, n.process.Env...)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func TestPythonSDK(t *testing.T) {
	require.Regexp(t, `\d+ passed in`, sharedNode(t).python(t, "-m", "pytest", "-q", "-p", "no:cacheprovider"))
}

func TestDemo(t *testing.T) {
	require.Regexp(t, `\d+ ms  fork 16 ways`, sharedNode(t).python(t, "demo.py"))
}
