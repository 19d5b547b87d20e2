package build

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/template"
)

func step(kind string, args ...string) api.Step {
	return api.Step{Type: kind, Args: args, FilesHash: strings.Repeat("a", 64)}
}

func mustPlan(t *testing.T, r api.Recipe, base *repo.Image) plan {
	t.Helper()
	p, err := newPlan(r, base, r.FromImage != "", Spec{})
	require.NoError(t, err)
	return p
}

func TestUserAndDirectory(t *testing.T) {
	own := &repo.Image{User: "app", WorkDir: "work"}
	for _, c := range []struct {
		recipe    api.Recipe
		base      *repo.Image
		user, dir string
	}{
		{api.Recipe{FromImage: "i"}, nil, "user", ""},
		{api.Recipe{FromImage: "i"}, own, "app", "/work"},
		{api.Recipe{FromTemplate: "t"}, nil, "", ""},
		{api.Recipe{FromImage: "i", Dockerfile: true}, nil, "root", "/"},
		{api.Recipe{FromImage: "i", Dockerfile: true}, own, "app", "/work"},
		{api.Recipe{FromImage: "i", Steps: []api.Step{step("user", "1:2"), step("WORKDIR", "a/"), step("WORKDIR", "../b")}}, own, "1:2", "/work/b"},
	} {
		c.recipe.Steps = append(c.recipe.Steps, step("RUN", "true"), step("RUN", "true", "other"))
		p := mustPlan(t, c.recipe, c.base)
		require.Equal(t, []string{c.user, c.dir}, []string{p.Image.User, p.Image.WorkDir})
		run := p.Stages[len(c.recipe.Steps)-1].Work.Command
		require.Equal(t, []string{c.user, c.dir}, []string{run.User, run.Dir})
		require.Equal(t, "other", p.Stages[len(c.recipe.Steps)].Work.Command.User)
	}
	require.Equal(t, &repo.Image{User: "app", WorkDir: "work"}, own)
}

func TestVariables(t *testing.T) {
	base := &repo.Image{Env: []string{"A=1"}}
	for _, c := range []struct {
		docker     bool
		word, want string
	}{
		{false, `$A ${A}x ${B:-b} [$B]`, `1 1x b []`},
		{false, `{"a": 'b'} C:\$A $(id) ` + "`id`\n", `{"a": 'b'} C:\1 $(id) ` + "`id`\n"},
		{false, `a << b`, `a << b`},
		{false, `$HOME:$PATH`, "/root:" + defaultPath},
		{true, `"$A  x"'$A'\$A$HOME`, `1  x$A$A`},
	} {
		p := mustPlan(t, api.Recipe{Dockerfile: c.docker, Steps: []api.Step{step("ENV", "A", "2", "V", c.word)}}, base)
		require.Equal(t, []string{"A=2", "V=" + c.want}, p.Image.Env)
	}
	p := mustPlan(t, api.Recipe{Steps: []api.Step{step("ARG", "A", "secret", "B", "b"), step("RUN", "true"), step("ENV", "C", "$B")}}, base)
	require.Equal(t, map[string]string{"A": "secret", "B": "b"}, p.Stages[2].Work.Command.Env)
	require.Equal(t, []string{"A=1", "C=b"}, p.Image.Env)
	require.Equal(t, "[1/3] ARG A B", p.Stages[1].Title)

	for _, c := range []struct {
		steps       []api.Step
		step, cause string
	}{
		{[]api.Step{step("ENV", "B", "${A:-")}, "1", "missing '}'"},
		{slices.Repeat([]api.Step{step("ENV", "A", "$A$A")}, 30), "17", "longer than"},
		{[]api.Step{step("ENV", "A", strings.Repeat("x", 1e5)), step("USER", strings.Repeat("$A", 6e4))}, "2", "expands to more"},
	} {
		_, err := newPlan(api.Recipe{Steps: c.steps}, base, false, Spec{})
		failure, _ := errors.AsType[*api.BuildFailure](err)
		require.ErrorContains(t, err, c.cause)
		require.Equal(t, c.step, failure.Step)
	}
}

func TestStartIsInheritedWithItsUser(t *testing.T) {
	base := &repo.Image{Start: &repo.Start{Command: "serve", User: "root"}}
	recipe := api.Recipe{Steps: []api.Step{step("USER", "app")}}
	require.Equal(t, base.Start, mustPlan(t, recipe, base).Image.Start)
	recipe.ReadyCmd = "check"
	require.Equal(t, &repo.Start{Ready: "check", User: "app"}, mustPlan(t, recipe, base).Image.Start)
}

func TestAStepsKeyHoldsAllThatItSees(t *testing.T) {
	other := step("COPY", "a", "b")
	other.FilesHash = strings.Repeat("b", 64)
	seen := map[template.Key]bool{}
	for _, steps := range [][]api.Step{
		{step("RUN", "a")}, {step("RUN", "b")}, {step("RUN", "a", "root")}, {step("EXEC", "a")},
		{step("ENV", "A", "1"), step("RUN", "a")}, {step("ARG", "A", "2"), step("RUN", "a")}, {step("WORKDIR", "/"), step("RUN", "a")},
		{step("COPY", "a", "b")}, {other}, {step("COPY", "a", "b", "x")}, {step("COPY", "a", "b", "", "700")}, {step("USER", "root"), step("COPY", "a", "b")},
	} {
		key := template.KeyOf(mustPlan(t, api.Recipe{Steps: steps}, nil).Stages[len(steps)].Work)
		require.False(t, seen[key], steps)
		seen[key] = true
	}
}

func TestCheckRecipe(t *testing.T) {
	for cause, bad := range map[string]api.Step{
		"type must be": step("ADD", "a", "b"), "a command": step("RUN"), "NUL": step("RUN", "a\x00"), "holds =": step("ENV", "A=B", ""),
		"not octal": step("COPY", "a", "b", "", "u+x"), "filesHash": {Type: "COPY", Args: []string{"a", "b"}, FilesHash: "../x"},
		"a destination": step("COPY", "a"), "one user": step("USER", ""), "longer than": step("RUN", strings.Repeat("x", maxWord+1)),
	} {
		err := checkRecipe(api.Recipe{FromImage: "i", Steps: []api.Step{step("run", ""), bad}})
		require.ErrorIs(t, err, fault.ErrInvalid)
		require.ErrorContains(t, err, "step 2")
		require.ErrorContains(t, err, cause)
	}
}

func TestWhatATemplateRuns(t *testing.T) {
	const command, health = "exec serve 'a b'", "exec /bin/sh -c ok"
	for _, c := range []struct {
		recipe api.Recipe
		own    bool // the Dockerfile has the CMD and the HEALTHCHECK
		want   *repo.Start
	}{
		{api.Recipe{}, false, &repo.Start{Command: "the base's"}},
		{api.Recipe{}, true, &repo.Start{Command: command, Ready: health, Optional: true}},
		{api.Recipe{ReadyCmd: "r"}, true, &repo.Start{Command: command, Ready: "r"}},
		{api.Recipe{StartCmd: "s"}, true, &repo.Start{Command: "s", Ready: health}},
		{api.Recipe{StartCmd: "s"}, false, &repo.Start{Command: "s"}},
		{api.Recipe{Init: api.InitEntrypoint}, false, &repo.Start{Command: command, Ready: health}},
		{api.Recipe{IgnoreCmd: true}, true, &repo.Start{Command: "the base's"}},
		{api.Recipe{IgnoreHealthCheck: true}, true, &repo.Start{Command: command, Optional: true}},
		{api.Recipe{Init: api.InitSystemd}, true, nil},
		{api.Recipe{Init: api.InitNone}, true, nil},
	} {
		image := repo.Image{Entrypoint: []string{"serve"}, Cmd: []string{"a b"}, Health: []string{"CMD-SHELL", "ok"}, Start: &repo.Start{Command: "the base's"}}
		require.NoError(t, complete(&image, c.recipe, Spec{}, c.own, c.own))
		require.Equal(t, []any{c.want, c.recipe.Init == api.InitSystemd}, []any{image.Start, image.Systemd}, c.recipe)
	}
	require.ErrorIs(t, complete(&repo.Image{}, api.Recipe{Init: api.InitEntrypoint}, Spec{}, false, false), template.ErrNoEntrypoint)
}
