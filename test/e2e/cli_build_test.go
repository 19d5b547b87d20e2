package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
	"aenv/server/api"
)

func TestCLIImages(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	image := registrytest.New(t).Host + "/team/cli-small:v1"
	pushSlimImage(t, image, v1.Config{Env: []string{"PATH=/usr/bin:/image", "APPS=/srv"}}, nil)

	t.Run("pull", func(t *testing.T) {
		u := u.in(t)
		require.Equal(t, "cli-small", u.ok("pull", image, "-d"))
		require.Contains(t, u.onTerminal("template", "watch", "cli-small").end(0), "is ready after")
		require.Equal(t, "root / /srv", u.sh(u.start("cli-small:v1"), "echo $USER $PWD $APPS"))
		require.Contains(t, strings.Fields(u.ok("template", "ls", "-o", "id")), "cli-small")
		require.Contains(t, u.ok("__complete", "start", "cli-sm"), "cli-small\ttemplate")
		u.ok("template", "rm", "cli-small")
		require.NotContains(t, strings.Fields(u.ok("template", "ls", "-o", "id")), "cli-small")
	})

	t.Run("build", func(t *testing.T) {
		u := u.in(t)
		u.write("Dockerfile", "ARG IMAGE\nFROM $IMAGE\nRUN echo $(id -un) $PWD >/began\nENV PATH=/first:$PATH\nWORKDIR $APPS/app\nCOPY note .\n", 0o644)
		u.write("note", "copied", 0o644)
		id := u.start(u.ok("build", "--name", "cli-from-image", "--build-arg", "IMAGE="+image))
		require.Equal(t, "root /\n/first:/usr/bin:/image /srv/app\ncopied", u.sh(id, "cat /began; echo $PATH $PWD; cat note"))
	})

	t.Run("cold", func(t *testing.T) {
		u := u.in(t)
		id := u.start("--cold", image, "--cpu-count", "1", "--mem", "384M", "--disk", "3G", "--drive", "image="+image+",mount=/data")
		info := u.own(id).info()
		require.Equal(t, []int64{1, 384, 3072}, []int64{int64(info.CPUCount), int64(info.MemoryMB), info.DiskSizeMB})
		require.Equal(t, "read-only", u.sh(id, "test -x /data/usr/bin/cat; (: >/data/new) || echo read-only"))
	})
}

const cliDockerfile = `FROM base
LABEL purpose=test
ARG WHO=nobody
ENV GREETING="hello $WHO" LITERAL='$WHO'
WORKDIR /srv
WORKDIR app
COPY . .
COPY --chown=user:user --chmod=750 conf/*.ini /etc/app/
COPY conf/[[]id].ini renamed
COPY <<EOF /etc/app/inline
for $WHO
EOF
ADD packed.tar /opt/
RUN ["sh", "-c", "echo exec $WHO >log"]
SHELL ["/bin/bash", "-c"]
RUN <<EOF
echo {here,document} >>log
echo shown-in-the-$((1+1))-log
EOF
USER user
HEALTHCHECK CMD test -e /tmp/started
CMD ["sh", "-c", "echo $$ >/tmp/started; exec sleep 1d"]
`

func TestCLIBuild(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	u.write("app/Dockerfile", "\ufeff"+strings.ReplaceAll(cliDockerfile, "\n", "\r\n"), 0o644)
	u.write("app/.dockerignore", "*.secret\r\nDockerfile\r\n.*\r\n", 0o644)
	u.write("app/key.secret", "", 0o600)
	u.write("app/run.sh", "", 0o755)
	u.write("app/conf/a.ini", "", 0o644)
	u.write("app/conf/[id].ini", "brackets\n", 0o644)
	require.NoError(t, os.Symlink("run.sh", u.path("app/link")))
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	require.NoError(t, errors.Join(w.WriteHeader(&tar.Header{Name: "./tool/unpacked", Mode: 0o750}), w.Close()))
	u.write("app/packed.tar", packed.String(), 0o644)

	build := []string{"build", "app", "--name", "cli-app", "--tag", "v1", "--build-arg", "WHO=a $b", "--cpu", "1", "--mem", "512"}
	r := u.run("", build...)
	require.Equal(t, cliResult{"cli-app\n", r.stderr, 0}, r)
	require.Contains(t, r.stderr, "shown-in-the-2-log")

	id := u.start("cli-app:v1")
	require.Equal(t, 512, u.own(id).info().MemoryMB)
	require.Equal(t, `user /srv/app hello a $b $WHO unset
conf link log packed.tar renamed run.sh
run.sh root 755
/etc/app/[id].ini user 750
/etc/app/a.ini user 750
/etc/app/inline root 644
/opt/tool/unpacked root 750
run.sh
brackets
for a $b
exec a $b
here document
sleep`, u.sh(id, `echo $USER $PWD $GREETING $LITERAL ${WHO-unset}; echo $(ls -A); stat -c '%n %U %a' run.sh /etc/app/* /opt/tool/*
		readlink link; cat renamed /etc/app/inline log /proc/$(cat /tmp/started)/comm`))

	u.write("app/Dockerfile", strings.Replace(cliDockerfile, "USER user\n", "\nRUN echo why-$((1+1)) >&2; exit 9\n", 1), 0o644)
	r = u.run("", build...)
	require.Equal(t, 1, r.code)
	require.Regexp(t, `(?s)why-2.*\naenv: app/Dockerfile:21: .*9`, r.stderr)
	require.NotContains(t, r.stderr, "shown-in-the-2-log", "the steps before it were cached, whatever the line ends")
	var builds []api.Build
	u.decode(&builds, "template", "ls", "cli-app")
	require.Equal(t, []string{api.BuildError, api.BuildReady}, []string{builds[0].Status, builds[1].Status})
	u.fails(1, "why-2", "template", "watch", "cli-app")

	r = u.run("FROM base\nFORM base\n", "build", "-", "--name", "cli-app")
	require.Contains(t, r.stderr, "aenv: stdin:2: ")
	require.Equal(t, "hello a $b", u.sh(u.start("cli-app"), "echo $GREETING"), "the old template stays")
}

const stagedDockerfile = `FROM base AS build
RUN --mount=type=secret,id=token --mount=type=cache,target=/cache cat /run/secrets/token; echo run >>/cache/runs; cp /cache/runs /runs
FROM base
RUN install -d -o nobody /var/run/svc; sleep 1d &
COPY --from=build /runs /
COPY empty/ /out/
RUN touch /run/svc/a; ! pgrep sleep
CMD exit 3
`

func TestCLIBuildInStages(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	const secret = "a-secret-of-the-build"
	u.write("token", secret, 0o600)
	require.NoError(t, os.Mkdir(u.path("empty"), 0o755))
	build := func(text string) cliResult {
		r := u.run(text, "build", "-", u.home, "--name", "Staged", "--secret", "id=token,src=token", "--cpu", "1", "--mem", "256")
		require.NotContains(t, r.stderr, secret)
		return r
	}
	r := build(stagedDockerfile)
	require.Zero(t, r.code, r.stderr)
	require.Contains(t, r.stderr, "****")
	require.Contains(t, r.stderr, "exit status 3", "which is no failure")

	t.Log("a step goes on from a cached one as from a fresh one, and finds its cache mount")
	r = build(strings.NewReplacer("cp /cache", "cp -p /cache", "svc/a", "svc/b").Replace(stagedDockerfile))
	require.Zero(t, r.code, r.stderr)
	require.Regexp(t, `CACHED .* RUN install`, r.stderr)
	require.Equal(t, "run run nobody b", u.sh(u.start("Staged"), "echo $(cat /runs; stat -c %U /run/svc; ls /run/svc /out/* 2>/dev/null | grep -v :)"))

	r = u.run("FROM Staged\nCOPY missing /\n", "build", "-", u.home, "--name", "on-staged")
	require.Contains(t, r.stderr, `aenv: stdin:2: "/missing" was not found`)
}
