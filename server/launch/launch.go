// Package launch runs a node or a gateway as a child process, for benchmarks and tests.
package launch

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
)

// Options say what to run.
type Options struct {
	Server string    // the aenv-server program
	Args   []string  // none for a node, or "gateway"
	Home   string    // AENV_HOME
	Env    []string  // further settings, as NAME=VALUE
	Log    io.Writer // receives the node's log
}

// Node is a running aenv-server.
type Node struct {
	// Env holds the E2B_* variables that the node printed, as NAME=VALUE.
	Env []string

	cmd    *exec.Cmd
	exited chan struct{}
	err    error
}

// command leaves out the caller's own node settings, but for where Firecracker is.
func (o Options) command(args ...string) *exec.Cmd {
	cmd := exec.Command(o.Server, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		return strings.HasPrefix(pair, "AENV_") && !strings.HasPrefix(pair, "AENV_FIRECRACKER=")
	})
	cmd.Env = slices.Concat(cmd.Env, []string{"AENV_HOME=" + o.Home, "AENV_LISTEN=127.0.0.1:0", "AENV_GATEWAY_LISTEN=127.0.0.1:0"}, o.Env)
	cmd.Stderr = o.Log
	return cmd
}

// Setup fills the home. An empty base leaves the repository empty.
func Setup(o Options, kernel, base string) error {
	if err := o.command("setup", "--kernel", kernel, "--base", base).Run(); err != nil {
		return fmt.Errorf("aenv-server setup: %w", err)
	}
	return nil
}

// Start returns once the node serves, on a free port of the loopback address.
func Start(ctx context.Context, o Options) (*Node, error) {
	n := &Node{cmd: o.command(o.Args...), exited: make(chan struct{})}
	stdout, err := n.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := n.cmd.Start(); err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = n.cmd.Process.Signal(syscall.SIGTERM) })
	defer stop()
	for lines := bufio.NewScanner(stdout); n.APIKey() == "" && lines.Scan(); {
		n.Env = append(n.Env, strings.TrimPrefix(lines.Text(), "export "))
	}
	go func() {
		n.err = n.cmd.Wait()
		close(n.exited)
	}()
	if n.APIKey() == "" {
		<-n.exited
		return nil, errors.Join(errors.New("the node ended before it was ready"), n.err, ctx.Err())
	}
	return n, nil
}

func (n *Node) variable(name string) string {
	for _, pair := range n.Env {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

// URL is where the node's API is.
func (n *Node) URL() string { return n.variable("E2B_API_URL") }

// SandboxURL is where its proxy is.
func (n *Node) SandboxURL() string { return n.variable("E2B_SANDBOX_URL") }

// APIKey is the key that the node printed.
func (n *Node) APIKey() string { return n.variable("E2B_API_KEY") }

// PID is the node's own process.
func (n *Node) PID() int { return n.cmd.Process.Pid }

// Stop ends the node in order, and returns how it exited.
func (n *Node) Stop() error { return n.end(syscall.SIGTERM) }

// Leave ends the node's own process in order, which leaves its sandboxes running.
func (n *Node) Leave() error { return n.end(syscall.SIGUSR1) }

// Kill ends the node's own process at once, which leaves its sandboxes running.
func (n *Node) Kill() { _ = n.end(syscall.SIGKILL) }

func (n *Node) end(signal os.Signal) error {
	_ = n.cmd.Process.Signal(signal) // it may be gone already
	<-n.exited
	return n.err
}
