package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/docker"
	"aenv/internal/wait"
)

// restartTime is how long the endpoint's clients wait for a node that is down.
const restartTime = 2 * time.Minute

func (a *app) dockerCommand() *cobra.Command {
	var o docker.Options
	idle, keep := 10*time.Second, seconds(6*3600)
	cmd := a.withNode(&cobra.Command{
		Use:   "docker",
		Short: "Serve the Docker Engine API, with a sandbox for each container",
		Long: "Serve the Docker Engine API on a socket that only you can open, and print the variables that lead Docker's clients there.\n" +
			"Each container is a sandbox, and each image a template. Containers outlast this command, for the next one with the same --state.",
		Example: "  aenv docker --socket /tmp/aenv.sock &\n  DOCKER_HOST=unix:///tmp/aenv.sock docker run --rm python:3.13 python -V",
	}, func(ctx context.Context, _ []string) (err error) {
		if o.Socket == "" {
			return misusef("the endpoint needs a --socket")
		} else if idle < 0 || idle%time.Second != 0 {
			return misusef("--idle must be whole seconds, or 0")
		} else if o.Socket, err = filepath.Abs(o.Socket); err != nil {
			return err
		} else if _, err := a.api.Nodes(ctx); err != nil {
			return err
		}
		patient := a.transport.Clone()
		patient.MaxIdleConnsPerHost, patient.DialContext = 100, dialThroughRestart
		o.Node, o.Dir, o.Idle, o.Keep, o.Log = a.clientOn(patient), cmp.Or(o.Dir, o.Socket+".state"), idle, keep.duration(), slog.New(slog.NewTextHandler(os.Stderr, nil))
		endpoint, err := docker.Listen(ctx, o)
		if err != nil {
			return err
		}
		fmt.Printf("export DOCKER_HOST='unix://%s'\nexport DOCKER_BUILDKIT=0\n", strings.ReplaceAll(o.Socket, "'", `'\''`))
		return endpoint.Serve()
	})
	f := cmd.Flags()
	f.StringVar(&o.Socket, "socket", "", "the `path` to listen on (required)")
	f.StringVar(&o.Dir, "state", "", "the `directory` of the containers' states and logs (default: the socket's path and .state)")
	f.DurationVar(&idle, "idle", idle, "pause a container that has had nothing to do for so long, until its next use; 0 never does")
	f.Var(&keep, "keep", "remove a container that no client has used for so long")
	return cmd
}

func dialThroughRestart(ctx context.Context, network, address string) (conn net.Conn, err error) {
	ctx, cancel := context.WithTimeout(ctx, restartTime)
	defer cancel()
	err = wait.Retry(ctx, 50*time.Millisecond, time.Second, func(int) error {
		if conn, err = new(net.Dialer).DialContext(ctx, network, address); errors.Is(err, syscall.ECONNREFUSED) {
			return err
		}
		return wait.Final(err)
	})
	return conn, err
}
