package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const cliPrompt = `user@\S+:~\$ `

func TestCLIShell(t *testing.T) {
	u := newCLIUser(t)
	s := u.onTerminal("start", "--timeout", "1h")
	b := u.own(s.expect(`Started sandbox (\w+)\.`))
	s.expect(cliPrompt)
	require.Zero(t, s.mode().Lflag&(unix.ECHO|unix.ICANON|unix.ISIG), "the terminal is raw")
	s.press("echo $((6*7)) $TERM $(stty size)\r")
	s.expect(`42 xterm 30 100\r\n`)

	s.resize(120, 40)
	s.press(`until [ "$(stty size)" = '40 120' ]; do sleep 0.1; done; echo re$0sized` + "\r")
	s.expect(`re\S*bashsized`)

	s.press("echo sleep$((1+1)) >/tmp/note; tail -f /tmp/note\r")
	s.expect("sleep2")
	s.press("\x03")
	s.expect(cliPrompt)
	s.press("echo status $?\r")
	s.expect("status 130")

	s.press("kept=$((7*7)); echo $kept\r")
	s.expect("49")
	b.fork(1)
	await(t, "the shell after a fork", func() bool {
		s.press("\x15echo kept $kept\r")
		time.Sleep(300 * time.Millisecond)
		return s.shows("kept 49")
	})
	s.press("exit 3\r")
	require.Regexp(t, "Sandbox "+b.SandboxID+` runs on; it pauses in (59|60)m\.\r\n$`, s.end(3))

	connect := func(t *testing.T, flags ...string) *cliScreen {
		s := u.in(t).onTerminal(append([]string{"connect", b.SandboxID[:8]}, flags...)...)
		s.expect(cliPrompt)
		return s
	}
	t.Run("paused from elsewhere", func(t *testing.T) {
		s := connect(t)
		s.press(`printf '\e[?1049h\e[?25l'; sleep 1000` + "\r")
		s.expect(`\x1b\[\?25l`)
		b.pause()
		require.Regexp(t, `\x1b\[\?1049l\x1b\[\?25h\s*aenv: sandbox \w+ has been paused`, s.end(1))
	})
	t.Run("resumed, and hung up", func(t *testing.T) {
		s := connect(t, "--timeout", "1h")
		s.press("echo pid$$\r")
		pid := s.expect(`pid(\d+)\r`)
		s.press("~.")
		require.Contains(t, s.end(129), "runs on")
		await(t, "the shell's end", func() bool { return u.run("", "exec", b.SandboxID, "test", "-d", "/proc/"+pid).code == 1 })
	})
	t.Run("terminated", func(t *testing.T) {
		s := connect(t)
		require.NoError(t, s.cmd.Process.Signal(syscall.SIGTERM))
		require.Contains(t, s.end(143), "runs on")
	})
	t.Run("a script", func(t *testing.T) {
		r := u.in(t).run("echo $((6*7))\nexit 5\n", "connect", b.SandboxID)
		require.Equal(t, cliResult{"42\n", r.stderr, 5}, r)
	})
	t.Run("deleted from elsewhere", func(t *testing.T) {
		s := connect(t)
		u.in(t).ok("rm", b.SandboxID)
		require.Contains(t, s.end(1), "has been deleted")
	})
}

func TestCLIShellKeepsItsSandbox(t *testing.T) {
	u := newCLIUser(t)
	s := u.onTerminal("start", "--timeout", "8", "--rm")
	b := u.own(s.expect(`Started sandbox (\w+)\.`))
	first := b.info().EndAt
	await(t, "a later end", func() bool {
		info := b.info()
		require.Equal(t, "running", info.State)
		return info.EndAt.After(first)
	})
	s.expect(cliPrompt)
	s.press("\x04")
	require.Contains(t, s.end(0), "has been deleted")
	u.fails(1, "no sandbox's ID begins with", "connect", b.SandboxID)
}
