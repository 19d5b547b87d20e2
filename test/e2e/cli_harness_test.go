package e2e

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/server/api"
)

// cliUser runs the built aenv in a home of their own, with the variables that the shared node printed.
type cliUser struct {
	*testing.T
	node *node
	home string
	env  []string
}

func newCLIUser(t *testing.T) *cliUser {
	n := sharedNode(t)
	return &cliUser{t, n, t.TempDir(), n.process.Env}
}

// in returns the same user in a subtest.
func (u cliUser) in(t *testing.T) *cliUser {
	u.T = t
	return &u
}

func (u *cliUser) command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(u.Context(), patience)
	u.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, filepath.Join(bin, "aenv"), args...)
	cmd.Dir, cmd.Env = u.home, append([]string{"HOME=" + u.home, "TERM=xterm"}, u.env...)
	return cmd
}

type cliResult struct {
	stdout, stderr string
	code           int
}

func (u *cliUser) run(stdin string, args ...string) cliResult {
	u.Helper()
	var stdout, stderr strings.Builder
	cmd := u.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		require.NoError(u, err)
	}
	return cliResult{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// ok returns the trimmed stdout of a command that must succeed.
func (u *cliUser) ok(args ...string) string {
	u.Helper()
	r := u.run("", args...)
	require.Zero(u, r.code, "aenv %q: %s", args, r.stderr)
	return strings.TrimSpace(r.stdout)
}

func (u *cliUser) fails(code int, message string, args ...string) {
	u.Helper()
	r := u.run("", args...)
	require.Contains(u, r.stderr, message, args)
	require.Equal(u, code, r.code, "aenv %q: %s", args, r.stderr)
}

func (u *cliUser) decode(into any, args ...string) {
	u.Helper()
	require.NoError(u, json.Unmarshal([]byte(u.ok(args...)), into))
}

// start returns the ID of a sandbox that is deleted when the test ends.
func (u *cliUser) start(args ...string) string {
	u.Helper()
	return u.own(u.ok(append([]string{"start", "-d", "--timeout", "1h"}, args...)...)).SandboxID
}

func (u *cliUser) own(id string) *box { return u.node.own(u.T, api.Sandbox{SandboxID: id}) }

func (u *cliUser) sh(id, script string) string {
	u.Helper()
	return u.ok("exec", id, "sh", "-ec", script)
}

func (u *cliUser) path(name string) string { return filepath.Join(u.home, name) }

func (u *cliUser) write(name, text string, mode os.FileMode) {
	u.Helper()
	require.NoError(u, os.MkdirAll(filepath.Dir(u.path(name)), 0o755))
	require.NoError(u, os.WriteFile(u.path(name), []byte(text), mode))
}

// cliScreen is aenv on a real terminal.
type cliScreen struct {
	*testing.T
	cmd      *exec.Cmd
	keyboard *os.File
	before   *unix.Termios

	mu     sync.Mutex
	unread string
	closed bool
}

func (u *cliUser) onTerminal(args ...string) *cliScreen {
	u.Helper()
	s := &cliScreen{T: u.T, cmd: u.command(args...)}
	keyboard, tty, err := pty.Open()
	require.NoError(u, err)
	s.keyboard = keyboard
	u.Cleanup(func() { s.keyboard.Close() })
	defer tty.Close()
	s.resize(100, 30)
	s.before = s.mode()
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = tty, tty, tty
	s.cmd.SysProcAttr = &unix.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(u, s.cmd.Start())
	go func() {
		_, _ = io.Copy(s, s.keyboard) // Linux ends a terminal with EIO
		s.mu.Lock()
		defer s.mu.Unlock()
		s.closed = true
	}()
	return s
}

func (s *cliScreen) Write(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unread += string(b)
	return len(b), nil
}

func (s *cliScreen) mode() *unix.Termios {
	mode, err := unix.IoctlGetTermios(int(s.keyboard.Fd()), unix.TCGETS)
	require.NoError(s, err)
	return mode
}

func (s *cliScreen) resize(cols, rows uint16) {
	require.NoError(s, pty.Setsize(s.keyboard, &pty.Winsize{Cols: cols, Rows: rows}))
}

func (s *cliScreen) press(keys string) {
	_, err := s.keyboard.WriteString(keys)
	require.NoError(s, err)
}

func (s *cliScreen) shows(text string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	require.False(s, s.closed, "the terminal closed without %s: %q", text, s.unread)
	return strings.Contains(s.unread, text)
}

func (s *cliScreen) isClosed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}

// expect reads the screen up to a pattern, and returns its last group.
func (s *cliScreen) expect(pattern string) (group string) {
	s.Helper()
	wanted := regexp.MustCompile(pattern)
	await(s.T, pattern, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		at := wanted.FindStringSubmatchIndex(s.unread)
		if at == nil {
			require.False(s, s.closed, "the terminal closed without %s: %q", pattern, s.unread)
			return false
		}
		group, s.unread = s.unread[at[len(at)-2]:at[len(at)-1]], s.unread[at[1]:]
		return true
	})
	return group
}

// end returns the rest of the screen, once aenv has exited with code and left the terminal as it was.
func (s *cliScreen) end(code int) string {
	s.Helper()
	_ = s.cmd.Wait()
	await(s.T, "the terminal's end", s.isClosed)
	require.Equal(s, code, s.cmd.ProcessState.ExitCode(), s.unread)
	require.Equal(s, s.before, s.mode())
	return s.unread
}
