package dockerfile

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/cmd/aenv/internal/buildcontext"
)

func convert(t *testing.T, text string, args map[string]string) (Plan, error) {
	dir := t.TempDir()
	for _, name := range []string{"a.txt", "b.txt"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(name[:1]), 0o600))
	}
	context, err := buildcontext.Open(dir, filepath.Join(dir, "Dockerfile"))
	require.NoError(t, err)
	return Convert(text, Options{Name: "Dockerfile", Context: context, Args: args, Arch: "amd64"})
}

// steps spells each step as its line, type and arguments, and the files that it sends.
func steps(t *testing.T, text string, args map[string]string) (all []string) {
	plan, err := convert(t, text, args)
	require.NoError(t, err)
	for _, s := range plan.Steps {
		line := fmt.Sprintf("%d %s %s", s.Line, s.Type, strings.Join(s.Args, "|"))
		if s.Files != nil {
			var packed bytes.Buffer
			require.NoError(t, s.Files.Pack(&packed, buildcontext.Sum{}))
			for r := tar.NewReader(&packed); ; {
				h, err := r.Next()
				if errors.Is(err, io.EOF) {
					break
				}
				content, _ := io.ReadAll(r)
				line += fmt.Sprintf(" (%s %o %s)", h.Name, h.Mode, content)
			}
		}
		all = append(all, line)
	}
	return all
}

func TestRun(t *testing.T) {
	require.Equal(t, []string{
		"2 EXEC /bin/sh|-c|echo $HOME   && true",
		"5 EXEC echo|$HOME|a b",
		"6 EXEC /bin/sh|-c|one\ntwo $X\n",
		"10 EXEC /bin/sh|-c|cat <<A >a && cat <<'B'\n1\nA\n2\nB",
		"16 EXEC /bin/bash|-o|pipefail|-c|a | b",
	}, steps(t, `FROM x
RUN echo $HOME \
# a comment
  && true
run ["echo", "$HOME", "a b"]
RUN <<-EOF
	one
	two $X
EOF
RUN cat <<A >a && cat <<'B'
1
A
2
B
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN --network=default a | b
`, nil))
}

func TestHereDocumentWithAnInterpreter(t *testing.T) {
	plan, err := convert(t, "FROM x\nRUN <<EOF\n#!/bin/sh -e\necho \"$0\" '%s'\nexit 7\nEOF\n", nil)
	require.NoError(t, err)
	argv := plan.Steps[0].Args
	out, err := exec.Command(argv[0], argv[1:]...).Output()
	require.EqualError(t, err, "exit status 7")
	file, rest, _ := strings.Cut(string(out), " ")
	require.Equal(t, "%s\n", rest)
	require.NoFileExists(t, file)
}

func TestVariables(t *testing.T) {
	const text = `ARG TAG=1 HIDDEN=h
ARG IMAGE=app:${TAG}
FROM --platform=$BUILDPLATFORM $IMAGE AS only
ARG TAG TARGETARCH UNSET
ARG GIVEN=default FILE=a
ENV PATH="/opt/bin:$PATH" NAME=${FILE}.txt
ENV OLD two words
WORKDIR $HOME/src
USER ${UNSET:-app}
COPY --chown=$USER $NAME ${UNSET:-b.txt} $GOPATH/
`
	args := map[string]string{"TAG": "2", "GIVEN": `$x "\`, "https_proxy": "p", "TYPO": "1"}
	require.Equal(t, []string{
		"3 ARG https_proxy|p", "4 ARG TAG|2", "4 ARG TARGETARCH|amd64", `5 ARG GIVEN|\$x \"\\`, "5 ARG FILE|a",
		`6 ENV PATH|"/opt/bin:$PATH"|NAME|${FILE}.txt`, "7 ENV OLD|two words", "8 WORKDIR $HOME/src", "9 USER ${UNSET:-app}",
		"10 COPY .|$GOPATH/|$USER| (a.txt 600 a) (b.txt 600 b)",
	}, steps(t, text, args))
	plan, _ := convert(t, text, args)
	require.Equal(t, "app:2", plan.From)
	require.Equal(t, []string{"Dockerfile has no ARG TYPO, so that --build-arg does nothing"}, plan.Notes)

	require.Equal(t, []string{"2 ENV A|a.txt", "3 ENV A|b.txt|B|$A", "4 COPY a.txt|/|| (a.txt 600 a)"},
		steps(t, "FROM x\nENV A=a.txt\nENV A=b.txt B=$A\nCOPY $B /", nil), "one ENV sees the values before it")
	require.Equal(t, []string{`3 ENV A|c:\\d \$x`}, steps(t, "# escape=`\nFROM x\nENV A=\"c:\\d `$x\"", nil))
}

func TestCopy(t *testing.T) {
	require.Equal(t, []string{"2 COPY a.txt|/new|app:app|0640 (a.txt 600 a)", "3 COPY .|dir|| (a.txt 711 a) (b.txt 711 b)"},
		steps(t, "FROM x\nCOPY --link --chown=app:app --chmod=0640 a.txt /new\nADD --chmod=a+x *.txt dir\nCOPY absent* /", nil))
	require.Equal(t, []string{"2 ARG V|1", "3 COPY EOF|/etc/conf|| (EOF 644 v='1' $kept\n)", "6 COPY .|/etc/|| (a.txt 600 a) (raw 644 $HOME\n)"},
		steps(t, "FROM x\nARG V=1\nCOPY <<EOF /etc/conf\nv='$V' \\$kept\nEOF\nCOPY a.txt <<\"raw\" /etc/\n$HOME\nraw\n", nil))
}

func TestStartAndReady(t *testing.T) {
	for text, want := range map[string][2]string{
		"":                                {},
		"CMD old\nCMD serve --port $PORT": {`exec /bin/sh -c 'serve --port $PORT'`},
		`CMD ["it's", ""]` + "\nENTRYPOINT [\"/e\"]": {`exec /e 'it'\''s' ''`},
		"CMD x\nCMD []":                        {},
		"HEALTHCHECK --interval=5s CMD a || b": {"", `exec /bin/sh -c 'a || b'`},
		`HEALTHCHECK CMD ["ok", "-q"]`:         {"", "exec ok -q"},
		"HEALTHCHECK CMD a\nHEALTHCHECK NONE":  {},
	} {
		plan, err := convert(t, "FROM x\n"+text, nil)
		require.NoError(t, err, text)
		require.Equal(t, want, [2]string{plan.StartCmd, plan.ReadyCmd}, text)
	}
}

func TestMetadataIsNoted(t *testing.T) {
	plan, err := convert(t, "FROM x\nLABEL a=b\nEXPOSE 80\nVOLUME /v\nSTOPSIGNAL 9\nMAINTAINER m\nCOPY absent* /", nil)
	require.NoError(t, err)
	require.Empty(t, plan.Steps)
	require.Len(t, plan.Notes, 6)
	require.Equal(t, "Dockerfile:2: LABEL has no effect on a template", plan.Notes[0])
	require.Equal(t, "Dockerfile:7: nothing matches absent*", plan.Notes[5])
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"":                                     "1: file with no instructions",
		"ARG A":                                " has no FROM",
		"RUN x":                                "1: RUN comes before FROM",
		"FROM scratch":                         "1: FROM scratch",
		"ARG B\nFROM $B":                       "2: FROM $B is empty",
		"FROM --platform=linux/arm64 x":        "1: FROM --platform=linux/arm64 is not supported",
		"FROM x AS a\n\nFROM y":                "3: a second FROM",
		"FROM x\nRUNN a":                       "2: unknown instruction: RUNN (did you mean RUN?)",
		"FROM x\nRUN":                          "2: RUN needs a command",
		"FROM x\nRUN <<EOF\na":                 "2: unterminated heredoc",
		"FROM x\nRUN <<EOF\na\nEOF \n":         "no space before or after it",
		"FROM x\nRUN --mount=type=secret a":    "2: RUN --mount=type=secret is not supported",
		"FROM x\nRUN --network=none a":         "2: RUN --network=none is not supported",
		"FROM x\nONBUILD RUN a":                "2: ONBUILD is not supported",
		"FROM x\nENV A=\"open":                 "2: failed to process",
		"FROM x\nCOPY --from=y /a /b":          "2: COPY --from is not supported",
		"FROM x\nADD https://host.example/a /": "2: ADD or COPY from a URL",
		"FROM x\nADD git@host.example:a.git /": "2: ADD or COPY from a URL",
		"FROM x\nCOPY --chmod=999 a.txt /":     "2: --chmod takes a mode",
		"FROM x\nCOPY a.txt absent /":          "2: absent is not in the context",
		"FROM x\nENV A=$IMAGES\nCOPY $A /":     "3: $A is needed before the build begins",
		"ARG G=1\nFROM x\nCOPY $G /":           "3: $G is needed before the build begins",
		"FROM x\nCOPY <<EOF /a\n$HOME\nEOF":    "2: the here-document uses $HOME",
	} {
		_, err := convert(t, text, nil)
		require.ErrorContains(t, err, want, text)
		require.Regexp(t, "^Dockerfile[: ]", err.Error())
	}
	_, err := convert(t, "FROM x\nENV A=a\n"+strings.Repeat("ENV A=$A$A\n", 60), nil)
	require.ErrorContains(t, err, "20: A is longer than")
}
