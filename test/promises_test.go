package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/require"
)

// lastRelease returns the directory of its programs, and that of its source.
func lastRelease(t *testing.T) (programs, source string) {
	programs = os.Getenv("AENV_TEST_RELEASE")
	if programs == "" {
		t.Skip("SKIPPED: `make test` builds the last release, if the checkout has its commit")
	}
	return programs, filepath.Join(programs, "source")
}

func output(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd, complaints := exec.CommandContext(t.Context(), program, args...), new(strings.Builder)
	cmd.Dir, cmd.Stderr = dir, complaints
	out, err := cmd.Output()
	require.NoError(t, err, "%s %v: %s", program, args, complaints)
	return string(out)
}

func requireKept(t *testing.T, old, now []string) {
	t.Helper()
	require.Greater(t, len(old), 5)
	require.Empty(t, slices.DeleteFunc(old, func(item string) bool { return slices.Contains(now, item) }), "these are gone")
}

func TestTheReleasedGoAPIStays(t *testing.T) {
	_, source := lastRelease(t)
	apidiff, old := os.Getenv("AENV_TEST_APIDIFF"), filepath.Join(t.TempDir(), "old")
	output(t, source, apidiff, "-m", "-w", old, "aenv")
	require.Empty(t, output(t, "..", apidiff, "-m", "-incompatible", old, "aenv"))
}

func TestTheReleasedRoutesStay(t *testing.T) {
	_, source := lastRelease(t)
	old, demandedBefore := routes(t, source)
	now, demanded := routes(t, "..")
	requireKept(t, old, now)
	for _, input := range demanded {
		route, _, _ := strings.Cut(input, " takes ")
		require.True(t, slices.Contains(demandedBefore, input) || !slices.Contains(old, route) || !slices.Contains(old, input[:strings.LastIndexAny(input, ".?")]), input)
	}
}

// routes lists each route, parameter, status and field of a tree's API with its type, and the inputs that a request must have.
func routes(t *testing.T, tree string) (all, demanded []string) {
	doc, err := openapi3.NewLoader().LoadFromFile(filepath.Join(tree, "server/api/openapi.yaml"))
	require.NoError(t, err)
	var describe func(at string, ref *openapi3.SchemaRef)
	describe = func(at string, ref *openapi3.SchemaRef) {
		if ref == nil {
			return
		}
		s, input := ref.Value, strings.Contains(at, " takes ")
		all = append(all, at)
		for _, kind := range s.Type.Slice() {
			all = append(all, at+" as "+kind)
		}
		for _, value := range s.Enum {
			all = append(all, fmt.Sprint(at, " = ", value))
		}
		for _, name := range s.Required {
			if input {
				demanded = append(demanded, at+"."+name)
			} else {
				all = append(all, at+"."+name+" always")
			}
		}
		for name, field := range s.Properties {
			describe(at+"."+name, field)
		}
		for _, part := range s.AllOf {
			describe(at, part)
		}
		describe(at+"[]", s.Items)
	}
	for path, item := range doc.Paths.Map() {
		for method, operation := range item.Operations() {
			route := method + " " + path
			all = append(all, route, route+" takes ")
			for _, p := range slices.Concat(item.Parameters, operation.Parameters) {
				if describe(route+" takes ?"+p.Value.Name, p.Value.Schema); p.Value.Required {
					demanded = append(demanded, route+" takes ?"+p.Value.Name)
				}
			}
			if body := operation.RequestBody; body != nil {
				for kind, content := range body.Value.Content {
					describe(route+" takes "+kind, content.Schema)
				}
			}
			for status, reply := range operation.Responses.Map() {
				all = append(all, route+" gives "+status)
				for kind, content := range reply.Value.Content {
					describe(route+" gives "+status+" "+kind, content.Schema)
				}
			}
		}
	}
	return all, demanded
}

func TestTheReleasedCommandsAndFlagsStay(t *testing.T) {
	programs, _ := lastRelease(t)
	for _, name := range []string{"aenv", "aenv-repo", "aenv-server"} {
		requireKept(t, commands(t, filepath.Join(programs, name)), commands(t, filepath.Join(os.Getenv("AENV_TEST_BIN"), name)))
	}
}

var (
	flagInHelp    = regexp.MustCompile(`(?m)^ +(-\w, )?(--[\w-]+)( \S)?`)
	commandInHelp = regexp.MustCompile(`(?m)^  ([a-z][\w-]*) +[A-Z]`)
)

// commands lists a command's flags and subcommands, and theirs.
func commands(t *testing.T, program string, words ...string) []string {
	at, help := strings.Join(words, " "), output(t, ".", program, append(slices.Clip(words), "--help")...)
	_, help, _ = strings.Cut(help, "Usage:")
	all := []string{at}
	for _, flag := range flagInHelp.FindAllStringSubmatch(help, -1) {
		all = append(all, fmt.Sprint(at, " ", flag[2], " takes a value: ", flag[3] != ""))
		if flag[1] != "" {
			all = append(all, at+" "+flag[1]+flag[2])
		}
	}
	for _, command := range commandInHelp.FindAllStringSubmatch(help, -1) {
		if len(words) < 3 && command[1] != filepath.Base(program) {
			all = append(all, commands(t, program, append(slices.Clip(words), command[1])...)...)
		}
	}
	return all
}

var setting = regexp.MustCompile("(?m)^type (\\w+) struct|(\\w+)[^\\n`]*`toml:\"(\\w+)|\"(AENV_\\w+)\"")

// The Go API's test covers the types of the settings, and this one their names in the file and the environment.
func TestTheReleasedSettingsStay(t *testing.T) {
	_, source := lastRelease(t)
	settings := func(tree string) (all []string) {
		for _, path := range strings.Fields(output(t, tree, "grep", "-rlE", `toml:"|"AENV_`, "--include=*.go", "--exclude=*_test.go", "server", "cmd", "runtime", "blockdev", "repo")) {
			text, err := os.ReadFile(filepath.Join(tree, path))
			require.NoError(t, err)
			within := ""
			for _, match := range setting.FindAllStringSubmatch(string(text), -1) {
				if match[1] != "" {
					within = match[1]
				} else if match[4] != "" {
					all = append(all, match[4])
				} else {
					all = append(all, within+"."+match[2]+" is "+match[3])
				}
			}
		}
		return all
	}
	requireKept(t, settings(source), settings(".."))
}
