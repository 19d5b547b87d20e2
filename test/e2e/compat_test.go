package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
)

func compatPath(t *testing.T, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if path == "" {
		t.Skipf("SKIPPED: it is slow and needs %s; `make test-compat` runs it", variable)
	}
	return path
}

func TestCompatCodeInterpreter(t *testing.T) {
	python, wheels := compatPath(t, "AENV_TEST_COMPAT_PYTHON"), compatPath(t, "AENV_TEST_WHEELS")
	// Every project's page lists all the wheels, and pip picks its own.
	index := serveHTTP(t, newInternet(t), siteA+":80", func(w http.ResponseWriter, r *http.Request) {
		_, file := filepath.Split(r.URL.Path)
		http.ServeFile(w, r, filepath.Join(wheels, file))
	})
	recipe, err := filepath.Abs("../../templates/code-interpreter-v1/Dockerfile")
	require.NoError(t, err)
	n := sharedNode(t)
	t.Log(sdkOutput(t, n.sdkCommand(t, filepath.Join(bin, "aenv"), "build", recipe, "--name", "code-interpreter-v1",
		"--build-arg", "PIP_INDEX_URL=http://"+index+"/simple", "--build-arg", "PIP_TRUSTED_HOST="+index)))

	out := sdkOutput(t, n.sdkCommand(t, append([]string{python, "-B"}, pytestArgs("../compat/test_code_interpreter.py")...)...))
	require.Regexp(t, `\d+ passed in`, out)
	t.Log(out)
}

// harborTrial is what the test reads of a trial's result.json.
type harborTrial struct {
	StartedAt  time.Time `json:"started_at"`
	FinishedAt time.Time `json:"finished_at"`
	Exception  any       `json:"exception_info"`
	Verifier   struct {
		Rewards map[string]float64 `json:"rewards"`
	} `json:"verifier_result"`
}

const ourEnvironment = "aenv.harbor:Environment"

// harbor runs a task with an agent, all trials at once, and returns their results.
func (n *node) harbor(t *testing.T, program, environment, task, agent string, trials int) []harborTrial {
	t.Helper()
	home, count := t.TempDir(), fmt.Sprint(trials)
	cmd := n.sdkCommand(t, program, "run", "--path", task, "--env", environment, "--agent", agent,
		"--n-attempts", count, "--n-concurrent", count, "--job-name", "job", "--timeout-multiplier", "3", "--yes")
	cmd.Dir = home
	cmd.Env = append(cmd.Env, "HOME="+home, "HARBOR_TELEMETRY=off", "DO_NOT_TRACK=1", "OTEL_SDK_DISABLED=true",
		"LITELLM_LOCAL_MODEL_COST_MAP=True", "HF_HUB_DISABLE_TELEMETRY=1", "HF_HUB_OFFLINE=1", "FASTMCP_CHECK_FOR_UPDATES=off")
	t.Log(sdkOutput(t, cmd))

	files, err := filepath.Glob(filepath.Join(home, "jobs/job/*/result.json"))
	require.NoError(t, err)
	require.Len(t, files, trials)
	results := make([]harborTrial, trials)
	for i, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(text, &results[i]))
		require.Nil(t, results[i].Exception)
	}
	return results
}

// harborFiles are the programs that Harbor and the task call, and the libraries.
var harborFiles = regexp.MustCompile(`^(\./)?(s?bin|lib|lib64|tmp/|usr/lib(64)?/([^/]*-linux-gnu/)?[^/]*\.so[.0-9]*|usr/s?bin/` +
	`(sh|dash|bash|cat|chmod|chown|find|gzip|head|id|install|ls|mkdir|rm|sed|sleep|stat|sysctl|tar|tr))$`)

func TestCompatHarbor(t *testing.T) {
	program := filepath.Join(filepath.Dir(compatPath(t, "AENV_TEST_COMPAT_PYTHON")), "harbor")
	n, registry := newNode(t, noPools), registrytest.New(t)
	pushPartOfBase(t, registry.Host+"/shop:v1", harborFiles, v1.Config{Env: []string{"UNIT=crates"}}, nil)
	task := filepath.Join(t.TempDir(), "orders")
	require.NoError(t, os.CopyFS(task, os.DirFS("../compat/task")))
	dockerfile := filepath.Join(task, "environment/Dockerfile")
	text, err := os.ReadFile(dockerfile)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dockerfile, []byte(strings.Replace(string(text), "REGISTRY", registry.Host, 1)), 0o600))

	trials := n.harbor(t, program, "e2b", task, "oracle", 4)
	for _, trial := range trials {
		require.Equal(t, map[string]float64{"reward": 1}, trial.Verifier.Rewards)
		for _, other := range trials {
			require.True(t, trial.StartedAt.Before(other.FinishedAt), "the trials overlap")
		}
	}

	t.Log("a later job finds the template, and earns nothing without the solution")
	registry.Inject(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		t.Errorf("the template is built again: %s", r.URL)
		http.NotFound(w, r)
	})
	require.Equal(t, map[string]float64{"reward": 0}, n.harbor(t, program, "e2b", task, "nop", 1)[0].Verifier.Rewards)
	require.Equal(t, map[string]float64{"reward": 1}, n.harbor(t, program, ourEnvironment, task, "oracle", 1)[0].Verifier.Rewards)
	require.Len(t, n.processes(), 1, "only the block server is left")
}
