package runtime_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/runtime"
	"aenv/runtime/guest"
	"aenv/runtime/internal/testenv"
	"aenv/runtime/internal/vmm"
	"aenv/runtime/network"
	"aenv/runtime/network/addr"
)

// orphanEnv turns the test binary into a node that restores a VM and dies.
const orphanEnv = "AENV_TEST_ORPHAN"

type orphan struct {
	Spec  runtime.Spec
	State string
}

func TestMain(m *testing.M) {
	if job := os.Getenv(orphanEnv); job != "" {
		fmt.Fprintln(os.Stderr, restoreAndDie(job))
		os.Exit(1)
	}
	m.Run()
}

func restoreAndDie(job string) error {
	var o orphan
	if err := json.Unmarshal([]byte(job), &o); err != nil {
		return err
	}
	rt, err := testenv.NewRuntime(context.Background())
	if err != nil {
		return err
	}
	if o.Spec.Net, err = network.New(); err != nil {
		return err
	}
	vm, err := rt.Restore(context.Background(), o.Spec, o.State)
	if err != nil {
		return err
	}
	fmt.Print(vm.PID())
	return unix.Kill(0, unix.SIGKILL) // this process's own group
}

func (s *suite) attach(t *testing.T) {
	m := newMachine(t, s.template)
	_, err := s.Attach(m.ctx, m.spec.Dir)
	require.ErrorIs(t, err, fs.ErrNotExist)

	job, err := json.Marshal(orphan{m.spec, s.template.state})
	require.NoError(t, err)
	node := exec.Command("/proc/self/exe")
	node.Env, node.Stderr = append(os.Environ(), orphanEnv+"="+string(job)), os.Stderr
	node.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	out, err := node.Output()
	require.ErrorContains(t, err, "killed")
	pid, err := strconv.Atoi(string(out))
	require.NoError(t, err)

	ns, err := network.Of(pid)
	require.NoError(t, err)
	defer ns.Close()
	m.client = guest.NewClient(ns.Dial)
	require.NoError(t, m.client.Init(m.ctx, guest.Init{}))
	// Nobody reads the console, and this is more than the guest's kernel buffers.
	fillFIFO(t, filepath.Join(m.spec.Dir, vmm.Console))
	result, err := m.client.Run(m.ctx, guest.Command{Script: "printf %4500s >/dev/console"})
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, result.Stderr)

	m.VM, err = s.Attach(m.ctx, m.spec.Dir)
	require.NoError(t, err)
	require.Equal(t, pid, m.PID())
	require.Equal(t, "2", m.count())
	m.requireMemory(m.merge(m.capture(runtime.Capture{Cumulative: true})))
	require.NoError(t, m.Thaw(m.ctx))

	m.crash()
	require.ErrorContains(t, m.Err(), "Kernel panic")
	_, err = s.Attach(m.ctx, m.spec.Dir)
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func fillFIFO(t *testing.T, path string) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	for err == nil {
		_, err = unix.Write(fd, make([]byte, page))
	}
	require.ErrorIs(t, err, unix.EAGAIN)
}

func (m *machine) crash() { m.dieOf("echo c >/proc/sysrq-trigger") }

// dieOf runs a script that is to end the VMM.
func (m *machine) dieOf(script string) {
	ctx, cancel := m.alive()
	defer cancel()
	_, err := m.client.Run(ctx, guest.Command{Script: script})
	require.Error(m.t, err)
	<-ctx.Done()
	require.NoError(m.t, m.ctx.Err(), "the VMM outlived its guest")
}

func (s *suite) death(t *testing.T) {
	m := newMachine(t, s.template)
	m.launch(s.host, s.template)
	require.NoError(t, m.Err())
	require.NoError(t, runtime.Reap(m.spec.Dir))
	require.ErrorContains(t, m.Freeze(m.ctx), "signal: killed")
	<-m.Done()
	require.ErrorContains(t, m.Err(), "signal: killed")
}

// staleConnection dials from the port of a connection that the guest believes open.
func (s *suite) staleConnection(t *testing.T) {
	from := s.template
	for range 2 {
		m := newMachine(t, from)
		m.launch(s.host, from)
		require.NoError(t, m.spec.Net.Do(func() error {
			return os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", []byte("40000 40000"), 0)
		}))
		conn, err := m.spec.Net.Dial(m.ctx, guest.Port)
		require.NoError(t, err)
		require.Equal(t, addr.GatewayIP+":40000", conn.LocalAddr().String())
		fmt.Fprint(conn, "GET /health HTTP/1.1\r\nHost: guest\r\n\r\n")
		status, err := bufio.NewReader(conn).ReadString('\n')
		require.NoError(t, err)
		require.Contains(t, status, "HTTP/1.1 20")
		from = m.pause()
		conn.Close()
	}
}

func (s *suite) badState(t *testing.T) {
	good, err := os.ReadFile(s.template.state)
	require.NoError(t, err)
	for name, content := range map[string][]byte{"empty": nil, "garbage": []byte(rand.Text()), "cut short": good[:len(good)/2]} {
		t.Run(name, func(t *testing.T) {
			state := filepath.Join(t.TempDir(), "state")
			require.NoError(t, errors.Join(os.WriteFile(state, content, 0o600), os.Chmod(state, 0o644)))
			m := newMachine(t, s.template)
			_, err := s.Restore(m.ctx, m.spec, state)
			require.Error(t, err)
			require.Regexp(t, "load of migration failed|snapshot state", err.Error())
			requireNoProcess(t, m.spec.Dir)
		})
	}
}

func (s *suite) badSpec(t *testing.T) {
	for want, spoil := range map[string]func(*runtime.Spec){
		"1 to 32 CPUs":        func(spec *runtime.Spec) { spec.CPUs = 0 },
		"MiB of memory":       func(spec *runtime.Spec) { spec.MemoryMiB = -1 },
		"be a regular file":   func(spec *runtime.Spec) { spec.MemoryMiB++ },
		"1 to 6 disks":        func(spec *runtime.Spec) { spec.Disks = nil },
		"disk0: stat /absent": func(spec *runtime.Spec) { spec.Disks[0] = "/absent" },
		"network namespace":   func(spec *runtime.Spec) { spec.Net = nil },
	} {
		m := newMachine(t, s.template)
		spoil(&m.spec)
		_, err := s.Restore(m.ctx, m.spec, s.template.state)
		require.ErrorContains(t, err, want)
	}

	m := newMachine(t, s.template)
	_, err := s.Boot(m.ctx, m.spec, runtime.Kernel{Image: sparseFile(t, 16)})
	require.Regexp(t, "(?i)kernel", err)
	requireNoProcess(t, m.spec.Dir)

	m = newMachine(t, s.template)
	ended, cancel := context.WithCancel(m.ctx)
	cancel()
	_, err = s.Restore(ended, m.spec, s.template.state)
	require.ErrorIs(t, err, context.Canceled)
	requireNoProcess(t, m.spec.Dir)
}

func requireNoProcess(t *testing.T, dir string) {
	links, err := filepath.Glob("/proc/[0-9]*/fd/2")
	require.NoError(t, err)
	for _, link := range links {
		console, _ := os.Readlink(link)
		require.NotEqual(t, dir, filepath.Dir(console), link)
	}
}

func (s *suite) canRestore(t *testing.T) {
	require.NoError(t, s.CanRestore(s.Identity()))
	for want, spoil := range map[string]func(*runtime.Identity){
		"bhyve":     func(id *runtime.Identity) { id.Runtime = "bhyve" },
		"0.9.1":     func(id *runtime.Identity) { id.Version, id.Model = "0.9.1", "older" },
		"mainframe": func(id *runtime.Identity) { id.Model = "mainframe" },
		"z80":       func(id *runtime.Identity) { id.CPU = "z80" },
	} {
		id := s.Identity()
		spoil(&id)
		err := s.CanRestore(id)
		require.ErrorIs(t, err, runtime.ErrIncompatible)
		require.ErrorContains(t, err, want)
	}
}
