package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

// servePackages returns an apt source, at a site that guests can reach. It also answers for siteB.
func servePackages(t *testing.T) string {
	t.Helper()
	dir := os.Getenv("AENV_TEST_PACKAGES")
	if dir == "" {
		t.Skip("SKIPPED: it is slow and needs AENV_TEST_PACKAGES; `make test-docker` runs it")
	}
	serveHTTP(t, newInternet(t), ":80", http.FileServer(http.Dir(dir)).ServeHTTP)
	return "deb [trusted=yes] http://" + siteA + "/ ./"
}

// buildWith builds a template of base and some packages.
func (u *cliUser) buildWith(source, name, packages string, flags ...string) {
	u.write(name+"/Dockerfile", "FROM base\nRUN rm /etc/apt/sources.list.d/*; echo '"+source+"' >/etc/apt/sources.list; apt-get update && "+
		"DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "+packages+"\n", 0o644)
	u.ok(append([]string{"build", name, "--name", name}, flags...)...)
}

// busyBoxTar is a script that prints a tar of BusyBox.
const busyBoxTar = `mkdir -p /tmp/tiny/bin && cp /lib/modules/*/modprobe /tmp/tiny/bin/busybox && ln -sf busybox /tmp/tiny/bin/sh && tar -cC /tmp/tiny .`

// composeFile has a counter in the memory of one service, which the other passes on.
const composeFile = `version: "3"
services:
  counter:
    image: tiny
    command: ["sh", "-c", "n=0; while :; do n=$$((n+1)); echo $$n | nc -l -p 7000; done"]
  front:
    image: tiny
    ports: ["8080:8080"]
    command: ["sh", "-c", "nc -ll -p 8080 -e sh -c 'until nc counter 7000 | grep .; do sleep 0.1; done'"]
`

const askFront = `cat </dev/tcp/127.0.0.1/8080`

func withDockerTemplate(t *testing.T) *cliUser {
	source, u := servePackages(t), newCLIUser(t)
	template, err := filepath.Abs("../../templates/docker")
	require.NoError(t, err)
	u.ok("build", template, "--name", "docker", "--build-arg", "APT_SOURCE="+source)
	return u
}

func TestDockerRunsAComposeProject(t *testing.T) {
	u := withDockerTemplate(t)
	u.write("project/compose.yaml", composeFile, 0o644)
	u.write("project/Dockerfile", "FROM docker\nWORKDIR /project\nCOPY compose.yaml .\n"+
		`CMD ["sh", "-c", "`+busyBoxTar+` | docker import - tiny && sleep infinity"]`+"\nHEALTHCHECK CMD docker image inspect tiny\n", 0o644)
	u.ok("build", "project", "--name", "project-down")
	u.write("up/Dockerfile", "FROM project-down\n"+`CMD ["sh", "-c", "`+busyBoxTar+` | docker import - tiny && docker-compose up"]`+"\nHEALTHCHECK CMD nc 127.0.0.1 8080 </dev/null | grep .\n", 0o644)
	u.ok("build", "up", "--name", "project-up")

	began := time.Now()
	b := u.node.create(t, "project-down")
	require.Equal(t, "1", b.run("docker-compose up -d >&2 && until "+askFront+" | grep .; do sleep 0.1; done"))
	cold := time.Since(began)
	began = time.Now()
	require.Regexp(t, `^\d+$`, u.node.create(t, "project-up").run(askFront))
	t.Logf("until the first answer: %s from the captured project, and %s with compose up", time.Since(began), cold)

	require.Equal(t, "overlay2", b.run("docker info --format '{{.Driver}}'"))
	b.pause()
	b.resume()
	require.Equal(t, "2", b.run(askFront))
	checkpoint, child := b.checkpoint(), b.fork(1)[0]
	require.Equal(t, "3\n4", child.run(askFront+";"+askFront))
	require.Equal(t, "3", b.run(askFront))
	_, err := u.node.Rollback(t.Context(), b.SandboxID, api.Rollback{CheckpointID: new(int64(checkpoint.CheckpointID))})
	require.NoError(t, err)
	require.Equal(t, "3", b.run(askFront))

	require.NoError(t, u.node.SetNetwork(t.Context(), b.SandboxID, api.UpdateNetwork{Egress: api.Egress{DenyOut: []string{siteB}}}))
	require.Equal(t, "reached\nrefused", b.run(`docker run --rm tiny sh -c 'for site in `+siteA+" "+siteB+`; do nc -w 5 $site 80 </dev/null && echo reached || echo refused; done'`))
}

// The task's images come from scratch, so that the guest needs no registry.
func TestDockerRunsAComposeTaskOfHarbor(t *testing.T) {
	program, u := filepath.Join(filepath.Dir(compatPath(t, "AENV_TEST_COMPAT_PYTHON")), "harbor"), withDockerTemplate(t)
	task := filepath.Join(u.home, "stock")
	t.Setenv("STOCK", "42")
	require.NoError(t, os.CopyFS(task, os.DirFS("../compat/compose-task")))
	u.write("stock/environment/files.tar", string(partOfBase(t, harborFiles, nil)), 0o644)
	for _, trial := range u.node.harbor(t, program, ourEnvironment, task, "oracle", 2) {
		require.Equal(t, map[string]float64{"reward": 1}, trial.Verifier.Rewards)
	}
	built := u.ok("snapshot", "ls", "-m", "harbor.compose=true", "-o", "json")
	require.Equal(t, 1, strings.Count(built, "snapshotID"))
	t.Setenv("STOCK", "41")
	require.Equal(t, map[string]float64{"reward": 0}, u.node.harbor(t, program, ourEnvironment, task, "oracle", 1)[0].Verifier.Rewards)
	require.JSONEq(t, built, u.ok("snapshot", "ls", "-m", "harbor.compose=true", "-o", "json"), "a later job builds nothing")
	require.Empty(t, u.ok("ls", "-m", "environment_name=stock", "-o", "id"))
}

func TestDockerPodmanRunsWithItsDefaults(t *testing.T) {
	source, u := servePackages(t), newCLIUser(t)
	u.buildWith(source, "podman", "podman")
	b := u.node.create(t, "podman")
	require.Equal(t, "overlay\nreached", b.run(busyBoxTar+` | podman import -q - tiny >&2; podman info --format '{{.Store.GraphDriverName}}'
		podman run --rm tiny sh -c 'nc -w 5 `+siteA+` 80 </dev/null && echo reached'`))
}

func TestDockerSystemdRunsOnRequest(t *testing.T) {
	source, u := servePackages(t), newCLIUser(t)
	u.buildWith(source, "systemd", "systemd")
	require.Equal(t, "init", u.node.create(t, "systemd").run("cat /proc/1/comm"), "by default it does not")
	u.write("unit/Dockerfile", "FROM systemd\nCOPY <<EOF /etc/systemd/system/nap.service\n[Service]\nExecStart=/bin/sleep 1d\nEOF\n", 0o644)
	u.ok("build", "unit", "--name", "with-unit", "--init", "systemd")
	asked := u.node.createWith(t, api.NewSandbox{TemplateID: "systemd", Timeout: anHour, Metadata: map[string]string{api.MetadataInit: api.InitSystemd}})
	require.Equal(t, "systemd running", asked.run("echo $(cat /proc/1/comm) $(systemctl is-system-running)"))

	b := u.node.create(t, "with-unit")
	require.Equal(t, "active", b.run("systemctl start nap && systemctl is-active nap"))
	b.pause()
	b.resume()
	require.Equal(t, "active", b.fork(1)[0].run("systemctl daemon-reexec; systemctl is-active nap"))
	require.NoError(t, u.node.PauseWith(t.Context(), b.SandboxID, api.Pause{Memory: new(false)}))
	b.resume()
	require.Equal(t, []string{"running", "inactive"}, strings.Fields(b.run("systemctl is-system-running; systemctl is-active nap || true")))
}
