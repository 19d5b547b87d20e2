package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
)

// The Python blocks of a guide make one program, and each "# prints:" in it gives a line of its output.
func TestGuides(t *testing.T) {
	t.Parallel()
	n := sharedNode(t)
	image := registrytest.New(t).Host + "/task:v1"
	pushSlimImage(t, image, v1.Config{}, nil)
	block, promise := regexp.MustCompile("(?ms)^```python\n(.*?)^```$"), regexp.MustCompile(`# prints: (.*)`)
	guides, err := filepath.Glob("../../docs/guides/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, guides)
	for _, guide := range guides {
		text, err := os.ReadFile(guide)
		require.NoError(t, err)
		var program strings.Builder
		for _, m := range block.FindAllSubmatch(text, -1) {
			program.Write(m[1])
		}
		if program.Len() == 0 {
			continue
		}
		t.Run(filepath.Base(guide), func(t *testing.T) {
			file := filepath.Join(t.TempDir(), "guide.py")
			require.NoError(t, os.WriteFile(file, []byte(program.String()), 0o600))
			cmd := n.sdkCommand(t, sdkPath(t, "AENV_TEST_PYTHON"), file)
			cmd.Env = append(cmd.Env, "IMAGES="+image)
			lines := strings.Split(sdkOutput(t, cmd), "\n")
			for _, m := range promise.FindAllStringSubmatch(program.String(), -1) {
				require.Contains(t, lines, m[1])
			}
		})
	}
}
