package e2e

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/client"
)

// dockerUser has `aenv docker` on a node of its own, and Docker's real clients.
type dockerUser struct {
	*cliUser
	stopEndpoint func()
}

func needDockerClients(t *testing.T) {
	if os.Getenv("AENV_TEST_HARNESSES") == "" {
		t.Skip("SKIPPED: it is slow and needs Docker's clients; `make test-harnesses` runs it")
	}
}

func newDockerUser(t *testing.T) *dockerUser {
	needDockerClients(t)
	n := siblingNode(t, "[sandbox]\ncpus = 1\nmemory_mb = 512\n"+noPools)
	return dockerUserOf(t, n, n.keepAddress())
}

func dockerUserOf(t *testing.T, n *node, urls []string) *dockerUser {
	u := &dockerUser{cliUser: &cliUser{t, n, t.TempDir(), slices.Concat(n.process.Env, urls, []string{"PATH=" + os.Getenv("PATH")})}}
	u.startEndpoint()
	return u
}

func (u *dockerUser) startEndpoint() {
	cmd := u.command("docker", "--socket", "s", "--idle", "2s")
	stdout, err := cmd.StdoutPipe()
	require.NoError(u, err)
	cmd.Stderr = u.Output()
	require.NoError(u, cmd.Start())
	u.stopEndpoint = func() { _, _ = cmd.Process.Signal(syscall.SIGKILL), cmd.Wait() }
	u.Cleanup(u.stopEndpoint)
	for lines, read := bufio.NewScanner(stdout), 0; read < 2; read++ {
		require.True(u, lines.Scan())
		u.env = append(u.env, strings.ReplaceAll(strings.TrimPrefix(lines.Text(), "export "), "'", ""))
	}
}

func (u *dockerUser) shell(script string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(u.Context(), patience)
	u.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = u.home, append([]string{"HOME=" + u.home}, u.env...)
	return cmd
}

// says runs a script on the client's side, and compares all that it prints with a pattern.
func (u *dockerUser) says(script, pattern string) string {
	u.Helper()
	out, err := u.shell(script).CombinedOutput()
	require.NoError(u, err, "%s: %s", script, out)
	require.Regexp(u, "(?s)^"+pattern+"$", strings.TrimSpace(string(out)), script)
	return strings.TrimSpace(string(out))
}

func (u *dockerUser) sandbox(container string) api.SandboxInfo {
	for info, err := range u.node.List(u.Context(), client.Filter{Metadata: map[string]string{"docker.name": container}}) {
		require.NoError(u, err)
		return info
	}
	return api.SandboxInfo{}
}

const echoServer = `import socket
s = socket.create_server(("", 8000)); print("listening", flush=True)
while True:
    with s.accept()[0] as c: c.sendall(c.makefile("rb").read().upper()); print("served", flush=True)`

func TestEngineRunsContainers(t *testing.T) {
	u := newDockerUser(t)
	u.says(`docker version -f '{{.Server.Os}}'; docker info -f '{{.OSType}}'; docker images --format '{{.Repository}}:{{.Tag}}' base`, "linux\nlinux\nbase:latest")
	u.says(`docker run --rm -e A=1 -w /new -u user -h box --add-host db:10.0.0.1 base sh -c 'echo $A $PWD $(id -un) $(hostname) $(getent hosts db); exit 3' || echo $?`, "1 /new user box 10.0.0.1 db\n3")
	u.says(`docker run --rm base absent || echo $?; docker run -v /:/host base true || echo $?`, ".*not found.*\n127\n.*cannot see the client's files.*\n125")
	u.says(`head -c 3M /dev/urandom >in; docker run --rm -i base cat <in | cmp - in; docker run --rm base sleep 5; docker ps -aq`, "")

	t.Log("exec and archives")
	u.says(`docker run -dit --name one --network none base bash; docker exec one sh -c 'echo out; echo err >&2; exit 4' 2>err || echo $? $(cat err)`, "[0-9a-f]{64}\nout\n4 err")
	u.says(`docker exec -i one md5sum <in | cmp - <(md5sum <in); docker exec -t one tty; docker exec one absent || echo $?; docker exec one /etc/passwd || echo $?`, "/dev/pts/.*127\n.*126")
	u.says(`mkdir -p d/e; cp in d/e/; ln -s e/in d/link; docker cp d one:/tmp/ >&-; docker cp in one:/tmp/file; docker cp one:/tmp/d back; docker cp one:/tmp/d/. flat; docker cp one:/tmp/file .
		diff -r --no-dereference d back; diff -r d flat; cmp in file; ! docker cp one:/absent .`, ".*/absent.*")
	u.says(`docker pause one; docker inspect -f '{{.State.Status}}' one`, "one\npaused")
	require.Equal(t, "paused", u.sandbox("one").State)
	u.says(`docker cp one:/tmp/file paused; docker unpause one; docker exec -d one sleep 1d; docker stop -t 1 one; docker wait one; docker cp one:/tmp/file stopped
		docker start one; docker exec one sh -c 'ls /tmp/file; grep -l sleep /proc/*/comm || :'; docker rm -f one`, ".*one\none\n137\n.*one\n/tmp/file\none")
	require.Empty(t, u.sandbox("one").SandboxID)

	t.Log("a server that waits is paused, and outlasts the node and the endpoint")
	u.write("server.py", echoServer, 0o644)
	foreground := u.shell(`exec docker run --rm --name server -p 8000 base python3 -c "$(cat server.py)"`)
	output, err := foreground.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, foreground.Start())
	lines := bufio.NewScanner(output)
	require.True(t, lines.Scan())
	address := u.says("docker port server 8000", `127.0.0.1:\d+`)
	ask := func() {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		defer conn.Close()
		text := strings.Repeat(rand.Text(), 1000)
		_, err = io.WriteString(conn, strings.ToLower(text))
		require.NoError(t, err)
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		answer, err := io.ReadAll(conn)
		require.NoError(t, err)
		require.Equal(t, text, string(answer))
	}
	askAndRest := func() {
		ask()
		require.True(t, lines.Scan())
		require.Equal(t, "served", lines.Text())
		await(t, "an idle pause", func() bool { return u.sandbox("server").Idle })
	}
	askAndRest()
	long := u.shell(`docker exec server sh -c 'echo before; touch /began; until [ -e /go ]; do sleep 0.2; done; echo after; exit 6'`)
	said := new(strings.Builder)
	long.Stdout = said
	require.NoError(t, long.Start())
	u.says("until docker exec server test -e /began; do :; done", "")
	u.node.stop(t)
	u.node.start(t)
	u.says("docker exec server touch /go", "")
	require.EqualError(t, long.Wait(), "exit status 6")
	require.Equal(t, "before\nafter\n", said.String())
	askAndRest()
	u.stopEndpoint()
	_ = foreground.Wait() // its connection has broken
	u.startEndpoint()
	ask()
	u.says(`docker stop server; while docker inspect server &>/dev/null; do sleep 0.1; done`, "server")
}

func TestEngineServesAGateway(t *testing.T) {
	needDockerClients(t)
	f := newFleet(t, false, 1, nil)
	f.addNodes(2, "")
	u := dockerUserOf(t, f.node, nil)
	u.write("server.py", echoServer, 0o644)
	u.says(`docker run -d --name server -p 8000 base python3 -c "$(cat server.py)"; until docker logs server | grep listening; do sleep 0.2; done`, `\w+\nlistening`)
	conn, err := net.Dial("tcp", u.says("docker port server 8000", `127.0.0.1:\d+`))
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "through")
	require.NoError(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	answer, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Equal(t, "THROUGH", string(answer))

	t.Log("an exec follows its container to another node")
	long, said := u.shell(`docker exec server sh -c 'echo before; touch /began; until [ -e /go ]; do sleep 0.2; done; echo after'`), new(strings.Builder)
	long.Stdout = said
	require.NoError(t, long.Start())
	u.says("until docker exec server test -e /began; do :; done", "")
	drained, err := f.Drain(t.Context(), u.sandbox("server").NodeID)
	require.NoError(t, err)
	require.Equal(t, 1, drained.Moved)
	u.says("docker exec server touch /go", "")
	require.NoError(t, long.Wait())
	require.Equal(t, "before\nafter\n", said.String())
	u.says("docker commit server kept:v1 >/dev/null; docker rm -f server; docker run --rm kept:v1 ls /go", "server\n/go")
}

func TestEngineKeepsImages(t *testing.T) {
	u, host := newDockerUser(t), registrytest.New(t).Host
	pushSlimImage(t, host+"/task:v1", v1.Config{Env: []string{"FROM=image"}, Cmd: []string{"cat", "/version"}}, map[string]string{"version": "first"})
	u.env = append(u.env, "IMAGE="+host+"/task:v1")
	u.says(`docker run --rm $IMAGE 2>err; ! docker pull $IMAGE-absent 2>err; cat err`, "first.*does not exist.*")
	u.says(`docker tag $IMAGE mine; docker inspect -f '{{.Id}}' mine $IMAGE | uniq | wc -l; docker rmi $IMAGE; docker run --rm mine`, "1\nUntagged: .*\nfirst")
	u.write("app/Dockerfile", "FROM mine AS tools\nARG WORD\nRUN echo $WORD >/word\nFROM mine\nCOPY --from=tools /word /\nCOPY note /\nCMD cat /word /note\n", 0o644)
	u.write("app/note", "copied\n", 0o644)
	u.says(`docker build -t app -t app:2 --build-arg WORD=built app; docker run --rm app:2`, ".*Successfully built [0-9a-f]{12}\nbuilt\ncopied")
	u.says(`id=$(docker build -q --build-arg WORD=built app 2>err); echo $id; docker run --rm $id; ! printf 'FROM mine\nFORM x' | docker build -`, "sha256:[0-9a-f]{64}\nbuilt\ncopied\n.*Dockerfile:2.*")
	u.says(`docker run --name work -e 'OWN=a "$b' mine sh -c 'echo second >/version'; docker commit -c 'CMD echo "$FROM $OWN" $(cat /version)' work saved; docker run --rm saved; ! docker rmi mine`,
		`sha256:\w+\nimage a "\$b second\n.*must force.*`)
	require.Equal(t, "second", u.node.create(t, "saved").run("cat /version"), "it is a template too")
}

// TestEngineServesHarnesses runs other people's programs, unchanged.
func TestEngineServesHarnesses(t *testing.T) {
	u := newDockerUser(t)
	tests, err := filepath.Abs("../harnesses")
	require.NoError(t, err)
	image := registrytest.New(t).Host + "/task:v1"
	pushSlimImage(t, image, v1.Config{Env: []string{"FROM=image"}}, nil)
	u.env = append(u.env, "IMAGE="+image, "AENV_TEST_HARNESSES="+os.Getenv("AENV_TEST_HARNESSES"), "GUEST_PACKAGES="+os.Getenv("AENV_TEST_HARNESS_PACKAGES"), "HF_HUB_OFFLINE=1", "LITELLM_LOCAL_MODEL_COST_MAP=True")
	t.Log(u.says(`"$AENV_TEST_HARNESSES/bin/python" -B -m pytest -q --tb=short --durations=0 -p no:cacheprovider `+tests, `.*\d+ passed.*`))
}

// TestEngineExecBesideOurClient reports ratios, which are a benchmark's and decide nothing.
func TestEngineExecBesideOurClient(t *testing.T) {
	u := newDockerUser(t)
	u.says("docker run -d --name one base sleep 1d", `\w+`)
	compare := func(what string, theirs, ours func()) {
		var times [2][]time.Duration
		for range 101 {
			for i, run := range []func(){theirs, ours} {
				began := time.Now()
				run()
				times[i] = append(times[i], time.Since(began))
			}
		}
		slices.Sort(times[0])
		slices.Sort(times[1])
		t.Logf("p50 of %s: Docker's %v, ours %v, ratio %.2f", what, times[0][50], times[1][50], float64(times[0][50])/float64(times[1][50]))
	}
	id, aenv := u.sandbox("one").SandboxID, filepath.Join(bin, "aenv")
	compare("an exec by the CLI", func() { u.says("docker exec one echo ok", "ok") }, func() { u.says(aenv+" exec -n -u root "+id+" echo ok", "ok") })
	compare("the CLI's own start", func() { u.says("docker --version", ".+") }, func() { u.says(aenv+" --version", ".+") })

	endpoint := http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", filepath.Join(u.home, "s"))
	}}}
	defer endpoint.CloseIdleConnections()
	read := func(resp *http.Response, err error) []byte {
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return body
	}
	sandbox, err := u.node.Connect(t.Context(), id, api.Connect{})
	require.NoError(t, err)
	daemon := u.node.own(t, sandbox).daemon()
	//nolint:bodyclose // read does.
	compare("an exec by the API", func() {
		var created struct{ ID string }
		require.NoError(t, json.Unmarshal(read(endpoint.Post("http://docker/containers/one/exec", "application/json", strings.NewReader(`{"Cmd":["echo","ok"],"AttachStdout":true}`))), &created))
		require.Contains(t, string(read(endpoint.Post("http://docker/exec/"+created.ID+"/start", "application/json", strings.NewReader("{}")))), "ok\n")
		require.Contains(t, string(read(endpoint.Get("http://docker/exec/"+created.ID+"/json"))), `"ExitCode":0`)
	}, func() {
		var out strings.Builder
		p, err := daemon.Start(t.Context(), guest.Command{Args: []string{"echo", "ok"}, User: "root"})
		require.NoError(t, err)
		_, err = p.Wait(&out, nil)
		require.Equal(t, []any{nil, "ok\n"}, []any{err, out.String()})
	})
}

func TestWarmPreparesATaskSet(t *testing.T) {
	t.Parallel()
	u, host := newCLIUser(t), registrytest.New(t).Host
	pushSlimImage(t, host+"/a/task:t0", v1.Config{}, map[string]string{"version": "warm"})
	u.write("tasks.txt", "# the set\r\n"+host+"/a/absent:t0\r\n\r\n  "+host+"/a/task:t0  # ours\r\n", 0o644)
	r := u.run("", "warm", "--file", "tasks.txt", "--cpu", "1", "--mem", "192")
	require.Regexp(t, regexp.QuoteMeta(host)+`/a/absent:t0: .*cannot pull.*\n1 of 2 images are warm`, r.stderr)
	require.Equal(t, 1, r.code)
	boots := func() int { return strings.Count(u.node.logs(), `first use" template=`+host) }
	require.Equal(t, 1, boots())
	u.ok("warm", host+"/a/task:t0", "--cpu", "1", "--mem", "192")
	b := u.node.create(t, host+"/a/task:t0")
	require.Equal(t, []any{192, "warm root", 1}, []any{b.MemoryMB, b.run("echo $(cat /version) $(id -un)"), boots()})
}
