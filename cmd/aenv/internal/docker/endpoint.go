// Package docker serves the Docker Engine API on a node's. A container is a sandbox, and an image a template.
package docker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"aenv/server/client"
)

// Options are an endpoint's settings.
type Options struct {
	Node   *client.Client
	Socket string
	// Dir keeps the containers' states and logs for the next endpoint.
	Dir string
	// Idle is how long a container may have nothing to do before it is paused; 0 is for ever.
	Idle time.Duration
	// Keep is how long a container outlasts its last use.
	Keep time.Duration
	Log  *slog.Logger
}

// Endpoint serves one socket.
type Endpoint struct {
	Options
	ctx      context.Context
	work     sync.WaitGroup
	lock     *os.File
	listener net.Listener

	mu     sync.Mutex
	boxes  map[string]*box // by ID
	names  map[string]*box // nil while it is being created
	execs  map[string]*execution
	images map[string][]string // the names that each ID was last seen with
	arch   string              // the nodes', once it is known
}

// Listen opens the socket for its owner alone, and takes over the containers in o.Dir. The endpoint
// ends with ctx, and leaves them as they are.
func Listen(ctx context.Context, o Options) (_ *Endpoint, err error) {
	e := &Endpoint{Options: o, ctx: ctx, boxes: map[string]*box{}, names: map[string]*box{}, execs: map[string]*execution{}, images: map[string][]string{}}
	if err := os.MkdirAll(o.Dir, 0o700); err != nil {
		return nil, err
	} else if e.lock, err = os.Open(o.Dir); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			e.lock.Close()
		}
	}()
	if info, err := e.lock.Stat(); err != nil || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() || info.Mode().Perm()&0o077 != 0 {
		return nil, errors.Join(err, fmt.Errorf("%s will hold the sandboxes' tokens, so it must be yours alone", o.Dir))
	} else if err := syscall.Flock(int(e.lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, fmt.Errorf("another endpoint uses %s: %w", o.Dir, err)
	}
	if e.listener, err = listenPrivately(o.Socket); err != nil {
		return nil, err
	}
	files, _ := os.ReadDir(o.Dir) // which has just been opened
	for _, file := range files {
		if filepath.Ext(file.Name()) != stateSuffix {
			continue
		} else if err := e.adopt(filepath.Join(o.Dir, file.Name())); err != nil {
			o.Log.Error("cannot take a container over", "file", file.Name(), "error", err)
		}
	}
	return e, nil
}

// listenPrivately replaces a socket that nobody serves, and no other file.
func listenPrivately(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == os.ModeSocket {
		conn, err := net.Dial("unix", path)
		if err == nil {
			conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // or else Listen says why not
		}
	}
	if longest := len(syscall.RawSockaddrUnix{}.Path) - 1; len(path) > longest {
		return nil, fmt.Errorf("a socket's path has at most %d bytes, and %s has %d", longest, path, len(path))
	}
	defer syscall.Umask(syscall.Umask(0o177))
	return net.Listen("unix", path)
}

// Serve returns once the endpoint's context has ended, and its work has stopped.
func (e *Endpoint) Serve() error {
	defer e.lock.Close()
	server := &http.Server{Handler: e.handler(), ReadHeaderTimeout: time.Minute, BaseContext: func(net.Listener) context.Context { return e.ctx }}
	defer context.AfterFunc(e.ctx, func() { server.Close() })()
	e.work.Go(e.upkeep)
	if err := server.Serve(e.listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	e.work.Wait()
	return nil
}
