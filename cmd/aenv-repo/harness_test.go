package main

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const asCommand = "AENV_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

// user runs the real program in a directory, with AENV_REPO set to "repo".
type user struct {
	*testing.T
	dir, binary string
	credential  *syscall.Credential
	random      *rand.ChaCha8
}

func newUser(t *testing.T) *user {
	binary, err := os.Executable()
	require.NoError(t, err)
	u := &user{T: t, dir: t.TempDir(), binary: binary, random: rand.NewChaCha8([32]byte{})}
	u.ok("init repo")
	return u
}

func (u *user) path(name string) string { return filepath.Join(u.dir, name) }

func (u *user) command(line string) *exec.Cmd {
	cmd := exec.CommandContext(u.Context(), u.binary, strings.Fields(line)...)
	cmd.Dir, cmd.Env = u.dir, []string{asCommand + "=1", "AENV_REPO=repo", "GORACE=atexit_sleep_ms=0"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: u.credential}
	return cmd
}

func (u *user) run(cmd *exec.Cmd) (stdout, stderr string, code int) {
	var out, errs bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errs
	require.NoError(u, cmd.Start())
	_ = cmd.Wait()
	return out.String(), errs.String(), cmd.ProcessState.ExitCode()
}

// ok runs a command that succeeds, with nothing on stderr.
func (u *user) ok(line string) string {
	u.Helper()
	stdout, stderr, code := u.run(u.command(line))
	require.Empty(u, stderr, line)
	require.Zero(u, code, line)
	return stdout
}

// fails runs a command that exits with code and a one-line error holding all of want.
func (u *user) fails(code int, line string, want ...string) (stdout string) {
	u.Helper()
	stdout, stderr, got := u.run(u.command(line))
	require.Regexp(u, `^aenv-repo: [^\n]+\n$`, stderr, line)
	for _, w := range want {
		require.Contains(u, stderr, w, line)
	}
	require.Equal(u, code, got, line)
	return stdout
}

// result has the JSON fields that tests look at, spelled as a script would.
type result struct {
	Name        string `json:"name"`
	Manifest    string `json:"manifest"`
	Generation  int    `json:"generation"`
	NewBytes    int64  `json:"newBytes"`
	SharedBytes int64  `json:"sharedBytes"`
	MovedBytes  int64  `json:"movedBytes"`
	Volumes     []struct {
		Size int64 `json:"size"`
	} `json:"volumes"`
}

func decode[T any](u *user, text string) (value T) {
	u.Helper()
	require.NoError(u, json.Unmarshal([]byte(text), &value), text)
	return value
}

func (u *user) json(line string) result {
	u.Helper()
	return decode[result](u, u.ok(line+" --json"))
}

func (u *user) names(args string) (names []string) {
	u.Helper()
	for _, r := range decode[[]result](u, u.ok("ls --json "+args)) {
		names = append(names, r.Name)
	}
	return names
}

// image writes a file of new random bytes.
func (u *user) image(name string, size int) []byte {
	data := make([]byte, size)
	_, _ = u.random.Read(data)
	u.write(name, data)
	return data
}

func (u *user) write(name string, data []byte) {
	require.NoError(u, os.WriteFile(u.path(name), data, 0o644))
}

func (u *user) read(name string) []byte {
	data, err := os.ReadFile(u.path(name))
	require.NoError(u, err)
	return data
}

func (u *user) same(want, got []byte) {
	u.Helper()
	require.True(u, bytes.Equal(want, got), "%d bytes differ from the %d expected", len(got), len(want))
}

// files returns the size of each file under dir, by its path from there.
func (u *user) files(dir string) map[string]int64 {
	sizes := map[string]int64{}
	_ = filepath.Walk(u.path(dir), func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			sizes[path[len(u.path(dir))+1:]] = info.Size()
		}
		return nil
	})
	return sizes
}

func (u *user) bytes(dir string) (total int64) {
	for _, size := range u.files(dir) {
		total += size
	}
	return total
}

// signalWhen sends a signal to a command as soon as state holds, unless the
// command ends first. The command runs in short steps and stands still while
// state is asked, so that a busy machine cannot make it slip far past.
func (u *user) signalWhen(cmd *exec.Cmd, signal os.Signal, state func() bool) {
	require.NoError(u, cmd.Start())
	ended := make(chan struct{})
	go func() {
		_ = cmd.Wait() // callers look at cmd.ProcessState
		close(ended)
	}()
	for cmd.Process.Signal(syscall.SIGSTOP) == nil {
		reached := state()
		if reached {
			_ = cmd.Process.Signal(signal)
		}
		_ = cmd.Process.Signal(syscall.SIGCONT)
		if reached {
			break
		}
		time.Sleep(500 * time.Microsecond)
	}
	<-ended
}
