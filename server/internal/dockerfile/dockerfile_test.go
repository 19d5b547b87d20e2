package dockerfile

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/internal/buildstep"
	"aenv/repo"
	"aenv/server/api"
)

func resolve(_ context.Context, name string) (*repo.Image, error) {
	switch name {
	case "absent":
		return nil, errors.New("no such image")
	case "configured":
		return &repo.Image{Env: []string{"FILE=f"}, Shell: []string{"bash", "-c"}, Cmd: []string{"serve"}, OnBuild: []string{"COPY trigger /"}, CPUs: 3}, nil
	}
	return nil, nil
}

func mustConvert(t *testing.T, file api.Dockerfile) *Graph {
	t.Helper()
	g, err := Convert(t.Context(), file, resolve)
	require.NoError(t, err)
	return g
}

func TestEachStageComesWholeAndAfterWhatItReads(t *testing.T) {
	g := mustConvert(t, api.Dockerfile{Target: "last", Text: `FROM one AS a
RUN a1
FROM absent AS unused
FROM scratch AS b
COPY --parents x/./y/*.go /
FROM two:v2 AS last
RUN last1
COPY --from=a /f /
RUN --mount=from=b,target=/b --mount=source=dir,target=/dir last3
FROM absent`})
	var lines []int
	for _, step := range g.Steps {
		lines = append(lines, step.Line)
	}
	require.Equal(t, []int{2, 5, 7, 8, 9}, lines)
	require.Equal(t, []Tree{{Step: 2}, {Context: "/dir"}}, g.Steps[4].Inputs)
	names, paths := g.Trees()
	require.Equal(t, []any{[]string{"one", "", "two:v2"}, []string{"/x/y/*.go", "/dir"}, "two:v2", Tree{Step: 5}}, []any{names, paths, g.Base, g.Result})
	require.Equal(t, map[string]int{"one": 1, "two:v2": 6}, g.Lines)
}

func TestABasePassesOn(t *testing.T) {
	g := mustConvert(t, api.Dockerfile{Text: "FROM configured\nCOPY $FILE /\nRUN echo {a,b}", Args: map[string]string{"http_proxy": "p", "STRAY": "1"}})
	_, paths := g.Trees()
	require.Equal(t, []string{"/trigger", "/f"}, paths)
	require.Equal(t, []string{"bash", "-c", "echo {a,b}"}, g.Steps[2].Run.Args)
	require.Equal(t, []any{[]string{"serve"}, 3, false, "root"}, []any{g.Image.Cmd, g.Image.CPUs, g.SetsCommand, g.Image.User})
	require.Empty(t, g.Image.OnBuild)
	require.Equal(t, []string{"HTTP_PROXY=p", "http_proxy=p"}, g.Proxy)
	require.Len(t, g.Notes, 1)
	require.Contains(t, g.Notes[0], "STRAY")
	require.True(t, mustConvert(t, api.Dockerfile{Text: "FROM configured\nENTRYPOINT x"}).SetsCommand)
}

func TestNamesThatOnlyTemplatesHave(t *testing.T) {
	for text, want := range map[string]string{
		"FROM Team/App:V1": "Team/App:V1", "ARG B=Mine\nFROM \\\n $B AS First\nFROM first": "Mine", "FROM docker.io/library/x:latest": "x", "FROM scratch": "",
	} {
		g := mustConvert(t, api.Dockerfile{Text: text + "\nRUN true"})
		require.Equal(t, []any{want, strings.Count(text, "\n") + 2}, []any{g.Base, g.Steps[0].Line}, text)
	}
	require.Equal(t, "host:5000/other", mustConvert(t, api.Dockerfile{Text: "FROM $UNSET", Image: "host:5000/other"}).Base)
}

func TestSecretsAreInNoStep(t *testing.T) {
	g := mustConvert(t, api.Dockerfile{Text: "FROM x\nRUN --mount=type=secret,id=s,required --mount=type=ssh true", Secrets: map[string][]byte{"s": []byte("v")}})
	require.Equal(t, []buildstep.Mount{{Kind: buildstep.Secret, Target: "/run/secrets/s", ID: "s", Mode: 0o400}}, g.Steps[0].Run.Mounts)
}

func TestErrorsNameTheirLine(t *testing.T) {
	for last, cause := range map[string]string{
		"FORM x":                                   "unknown instruction",
		"FROM absent":                              "no such image",
		"FROM --platform=linux/s390x x":            "not supported",
		"COPY --chmod=999 a /":                     "chmod",
		"COPY --from=absent a /":                   "no such image",
		"ADD https://git.invalid/a.git /":          "Git",
		"RUN --mount=type=ssh,required true":       "ssh",
		"RUN --mount=type=secret,id=s,required ls": "secret s",
		"RUN --device=x true":                      "device",
		"RUN <<END\nEND ":                          "closing word",
		"RUN --mount=from=a,dst=/a --mount=from=b,dst=/b --mount=from=c,dst=/c --mount=from=d,dst=/d --mount=dst=/e true": "the limit is 4",
	} {
		_, err := Convert(t.Context(), api.Dockerfile{Text: "FROM x\n\n" + last}, resolve)
		require.ErrorContains(t, err, cause, last)
		failure, _ := errors.AsType[*Error](err)
		require.Equal(t, 3, failure.Line, last)
	}
}

func TestExpansionIsBounded(t *testing.T) {
	for _, line := range []string{"ENV B=1 A=$A$A", "ARG A=${U:-$A${A}}", "ENV A $A $A", "ENV A=${A//?/$A}"} {
		_, err := Convert(t.Context(), api.Dockerfile{Text: "FROM x\nENV A=aa\n" + strings.Repeat(line+"\n", 25)}, resolve)
		require.ErrorContains(t, err, "A may expand to more than", line)
	}
	mustConvert(t, api.Dockerfile{Text: "FROM x\n" + strings.Repeat("ENV PATH=/x:$PATH\n", 200) + strings.Repeat("ENV L=${L:+$L:}/x\n", 10)})
}
