package e2e

import (
	"bufio"
	"crypto/rand"
	"crypto/sha256"
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/server/api"
)

func TestCLIAuth(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	address, key := u.node.process.URL(), u.node.process.APIKey()
	u.env = nil
	const saved = ".config/aenv/credentials"
	u.fails(1, "no API key for http://127.0.0.1:8000; run 'aenv auth'", "ls")
	u.fails(1, "refuses the API key from --api-key", "auth", "--url", address, "--api-key", "e2b_00")
	require.NoFileExists(t, u.path(saved))

	s := u.onTerminal("auth")
	s.expect(`URL \[http://127.0.0.1:8000\]: `)
	s.press(address + "\r")
	s.expect("API key: ")
	await(t, "a hidden prompt", func() bool { return s.mode().Lflag&unix.ECHO == 0 })
	s.press(key + "\r")
	require.NotContains(t, s.end(0), key)
	info, err := os.Stat(u.path(saved))
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
	u.ok("ls")

	s = u.onTerminal("auth", "--url", address)
	await(t, "a hidden prompt", func() bool { return s.mode().Lflag&unix.ECHO == 0 })
	s.press("\x03")
	s.end(130)

	u.env = []string{"E2B_API_KEY=e2b_00"}
	u.fails(1, "refuses the API key from E2B_API_KEY", "ls")
	u.ok("ls", "--api-key", key)
	u.env = nil

	target, err := url.Parse(address)
	require.NoError(t, err)
	front := httptest.NewTLSServer(httputil.NewSingleHostReverseProxy(target))
	defer front.Close()
	u.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})), 0o600)
	u.fails(1, "no API key for "+front.URL, "ls", "--url", front.URL)
	u.fails(1, "unknown authority; name it with --ca-file", "auth", "--url", front.URL, "--api-key", key)
	require.Zero(t, u.run(key+"\r\n", "auth", "--url", front.URL, "--ca-file", "ca.pem").code)
	u.ok("ls")
	front.Close()
	u.fails(1, "cannot reach the node", "ls")

	u.write(saved, fmt.Sprintf("\ufeffurl = %q\r\napi_key = %q\r\n", address, key), 0o600)
	u.ok("ls")
	u.write(saved, "api_kye = 'x'", 0o600)
	u.fails(1, `credentials:1: unknown key "api_kye"`, "ls")
}

func TestCLIUsage(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	for message, args := range map[string][]string{
		`unknown command "stort"`:   {"stort"},
		`unknown command "lss"`:     {"template", "lss"},
		"missing COMMAND":           {"exec", "id", "--"},
		"SANDBOX is empty":          {"rm", ""},
		"--cold needs an image":     {"start", "--cold"},
		`invalid DURATION "soon"`:   {"timeout", "id", "soon"},
		"needs a --name":            {"build"},
		"must be table, json or id": {"ls", "-o", "yaml"},
	} {
		u.fails(2, message, args...)
	}
	u.fails(1, "'aenv template ls' lists the templates", "start", "-d", "absent")
	u.fails(125, `no sandbox's ID begins with "0"`, "exec", "0", "true")
	require.Contains(t, u.ok("completion", "bash"), "__start_aenv")
}

func TestCLILifecycle(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	job := "job=" + rand.Text()
	id := u.start("-m", job, "-m", "note=a&b=\x1b[2J", "-e", "GREETING=a b", "--on-timeout", "kill")
	prefix, b := id[:8], u.own(id)
	require.Equal(t, "a b", u.sh(prefix, "echo $GREETING; echo state >/dev/shm/memory; echo state >~/disk"))
	require.Equal(t, "kill", b.info().Lifecycle.OnTimeout)

	var listed []api.SandboxInfo
	u.decode(&listed, "ls", "-m", job, "-m", "note=a&b=\x1b[2J")
	require.Len(t, listed, 1)
	require.Equal(t, id, listed[0].SandboxID)
	table := u.onTerminal("ls", "-m", job).end(0)
	require.Regexp(t, `^SANDBOX +TEMPLATE +STATE .*\n`+id+` +base +running .* in (59|60)m +job=\w+,note=a&b=\\x1b\[2J\r\n$`, table)
	require.Regexp(t, "^SANDBOX ", u.ok("ls", "-o", "table"))
	require.Equal(t, "[]", u.ok("ls", "-m", job, "--state", "paused"))
	require.Contains(t, u.ok("__complete", "exec", prefix), id+"\tbase, running")

	end := b.info().EndAt
	u.ok("timeout", prefix, "2h")
	require.Greater(t, b.info().EndAt.Sub(end).Minutes(), 59.0)

	children := strings.Fields(u.ok("fork", prefix, "-n", "2", "--timeout", "1h"))
	require.Len(t, children, 2)
	u.own(children[0])
	u.own(children[1])
	require.Equal(t, "state", u.sh(children[1], "cat /dev/shm/memory"))
	require.Len(t, strings.Fields(u.ok("ls", "-m", job, "-o", "id")), 3)
	require.Len(t, strings.Fields(u.ok("ls", "-m", job, "-o", "id", "--limit", "2")), 2)
	r := u.run("", "rm", children[0], "0", children[1])
	require.Equal(t, cliResult{children[0] + "\n" + children[1] + "\n", r.stderr, 1}, r, "a failure stops no other")

	require.Equal(t, id, u.ok("pause", prefix))
	require.Equal(t, id, u.ok("ls", "-m", job, "-s", "paused", "-o", "id"))
	require.JSONEq(t, `[{"sandboxID": "`+id+`", "state": "running"}]`, u.ok("resume", prefix, "--json"))
	require.Equal(t, "running", b.info().State)

	snapshot := u.ok("snapshot", "create", prefix, "--name", "cli-snapshot")
	require.Equal(t, snapshot, u.ok("snap", "ls", "--sandbox-id", prefix, "-o", "id"))
	require.Contains(t, u.ok("__complete", "start", "cli-s"), snapshot)
	require.Equal(t, "state", u.sh(u.start(snapshot), "cat /dev/shm/memory"))
	u.ok("snapshot", "rm", "cli-snapshot")
	u.fails(1, "there is no snapshot cli-snapshot:default", "snapshot", "rm", "cli-snapshot")

	u.ok("pause", "--disk-only", prefix)
	r = u.run("", "exec", prefix, "sh", "-c", "cat ~/disk; ls /dev/shm")
	require.Equal(t, cliResult{"state\n", "Resumed " + id + "; it is deleted after 5m without use.\n", 0}, r)
	u.ok("rm", prefix)
	require.Equal(t, "[]", u.ok("ls", "-m", job))
}

func TestCLIExec(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	id := u.start()
	require.Equal(t, "[a b][$HOME][][-t][--]", u.ok("exec", id, "printf", "[%s]", "a b", "$HOME", "", "-t", "--"))
	require.Equal(t, cliResult{"out\n", "err\n", 42}, u.run("", "exec", id, "--", "sh", "-c", "echo out; echo err >&2; exit 42"))
	require.Equal(t, "root /etc 1", u.ok("exec", "-u", "root", id, "-w", "/etc", "-e", "A=1", "sh", "-c", "echo $USER $PWD $A"))
	require.Equal(t, 137, u.run("", "exec", id, "sh", "-c", "kill -9 $$").code)
	u.fails(127, "absent", "exec", id, "absent")
	u.fails(125, "nobody-here", "exec", "-u", "nobody-here", id, "true")

	data := make([]byte, 3<<20)
	_, _ = rand.Read(data)
	require.Equal(t, sha256.Sum256(data), sha256.Sum256([]byte(u.run(string(data), "exec", id, "cat").stdout)))
	require.Equal(t, cliResult{"done\n", "", 0}, u.run(string(data), "exec", id, "sh", "-c", "exec <&-; sleep 0.3; echo done"))
	require.Empty(t, u.run("unread", "exec", "-n", id, "cat").stdout)
	require.Regexp(t, `^(typed)+/dev/pts/\d+\r\n$`, u.run("typed", "exec", "-t", id, "sh", "-c", "cat; tty").stdout)

	const waits = "; echo ready; while :; do sleep 0.1; done"
	s := u.onTerminal("exec", id, "sh", "-c", "trap 'exit 7' INT"+waits)
	s.expect("ready")
	s.press("\x03")
	s.end(7)

	// Whatever ends aenv ends the command too.
	noneLeft := func() {
		await(t, "the command's end", func() bool { return u.run("", "exec", id, "pgrep", "-f", "echo ready").code == 1 })
	}
	s = u.onTerminal("exec", id, "sh", "-c", "trap '' INT"+waits)
	s.expect("ready")
	await(t, "repeated Ctrl-C to end it", func() bool {
		_, _ = s.keyboard.WriteString("\x03")
		return s.isClosed()
	})
	s.end(130)
	noneLeft()

	cmd := u.command("exec", id, "sh", "-c", "while echo ready; do sleep 0.1; done")
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	require.True(t, bufio.NewScanner(stdout).Scan())
	stdout.Close()
	require.EqualError(t, cmd.Wait(), "exit status 141")
	noneLeft()
}

func TestCLIExecSaysWhatEndedACommand(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	id := u.start()
	u.fails(137, "its timeout passed", "exec", "--timeout", "1", id, "sleep", "1d")
	u.fails(125, "has ended (kernel_panic)", "exec", "-u", "root", id, "sh", "-c", "sleep 1; echo c >/proc/sysrq-trigger")
}

func TestCLIJobs(t *testing.T) {
	t.Parallel()
	u, job := newCLIUser(t), "job="+t.Name()
	table := func(args ...string) string { return u.ok(append(args, "-o", "table")...) }
	one, two := u.ok("start", "-d", "-m", job, "-m", "task=1", "base"), u.ok("start", "-d", "-m", job, "-m", "task=2", "base")
	u.ok("exec", one, "sh", "-c", "head -c 40M /dev/urandom >/dev/shm/a; head -c 4M /dev/urandom >a; sync a")
	require.Regexp(t, `^SANDBOX.*\n`+one+` +base +running +\d+% +\d+ MiB .*\n`+two+`.*$`, table("top", "-m", job))
	var info api.SandboxInfo
	u.decode(&info, "info", one[:10])
	require.Greater(t, info.Host.MemoryBytes, int64(40<<20))
	require.Greater(t, info.Host.DiskBytes, int64(4<<20))
	require.Regexp(t, `(?s)Host memory +\d+ MiB.*CPU time +\d`, table("info", one))

	u.ok("snapshot", "create", one, "-m", "kept=no")
	require.Regexp(t, ` ago +[4-9]\d MiB +- +`+job+`,kept=no,task=1$`, table("snapshot", "ls", "-m", job))
	u.fails(2, "missing SANDBOX or --metadata", "rm")
	u.fails(2, "not both", "pause", one, "-m", job)
	require.Equal(t, two, u.ok("pause", "-m", job, "-m", "task=2"))
	require.Equal(t, "Deleted 2 sandboxes", table("rm", "-m", job))
	require.Empty(t, u.ok("rm", "-m", job))
	require.Regexp(t, `(?s)started.*paused.*deleted`, table("logs", two))
	require.Regexp(t, `Reason +deleted`, table("info", two))
	require.ElementsMatch(t, []string{one, two}, strings.Fields(u.ok("endings", "-m", job, "--since", "1h", "-o", "id")))
	require.Regexp(t, `^TASK .*\n1 +1 +1 +0 .* [4-9]\d MiB\n2 .*$`, table("usage", "-m", job, "--by", "task"))
	require.Equal(t, "Deleted 1 snapshot", table("snapshot", "rm", "-m", job))
	require.Equal(t, "Deleted 2 endings", table("endings", "--delete", "-m", job))
}
