// Package rig runs the node that a benchmark measures.
package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/client"
	"aenv/server/launch"
)

// Options say what node to run.
type Options struct {
	Server, Kernel, Base string // as for aenv-server setup
	Runtime              string
	CPUs, MemoryMB       int64
	Progress             io.Writer
	Verbose              bool // also print the node's log
	// Keep, if set, is a directory in which the node's state stays for the next run.
	Keep string
}

// Rig is a node's home and repository, and the node while it is started.
type Rig struct {
	*client.Client
	// Dir is scratch space.
	Dir, Repo string

	options Options
	launch  launch.Options
	node    *launch.Node

	mu     sync.Mutex
	timing string
}

// With sets a home up, calls use, and removes all that it made.
func With(ctx context.Context, o Options, use func(*Rig) error) (err error) {
	r := &Rig{options: o}
	if r.Dir, err = os.MkdirTemp("", "aenv-bench-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(r.Dir)) }()
	log, err := os.Create(filepath.Join(r.Dir, "node.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	state := cmp.Or(o.Keep, r.Dir)
	r.Repo = filepath.Join(state, "repo")
	r.launch = launch.Options{Server: o.Server, Home: filepath.Join(state, "home"), Log: log, Env: []string{"AENV_RUNTIME=" + o.Runtime, "AENV_REPO=" + r.Repo}}
	if o.Verbose {
		r.launch.Log = io.MultiWriter(log, o.Progress)
	}
	fmt.Fprintln(o.Progress, "setting a node up")
	if err = launch.Setup(r.launch, o.Kernel, o.Base); err == nil {
		err = errors.Join(use(r), r.Stop())
	}
	if text, _ := os.ReadFile(log.Name()); err != nil && ctx.Err() == nil {
		err = fmt.Errorf("%w\nthe node's log ends:\n%s", err, text[max(0, len(text)-2000):])
	}
	return err
}

// Start starts the node anew, with these tables of settings.
func (r *Rig) Start(ctx context.Context, config string) (err error) {
	config = fmt.Sprintf("[sandbox]\ncpus = %d\nmemory_mb = %d\n%s", r.options.CPUs, r.options.MemoryMB, config)
	if err := errors.Join(r.Stop(), os.WriteFile(filepath.Join(r.launch.Home, "config.toml"), []byte(config), 0o600)); err != nil {
		return err
	}
	if r.node, err = launch.Start(ctx, r.launch); err != nil {
		return err
	}
	r.Client = client.New(r.node.URL(), r.node.APIKey(), client.WithTransport(timed{r, &http.Transport{MaxIdleConnsPerHost: 32}}))
	return nil
}

// Stop ends the node, if it runs.
func (r *Rig) Stop() error {
	node := r.node
	if r.node = nil; node == nil {
		return nil
	}
	return node.Stop()
}

// Home is the node's directory.
func (r *Rig) Home() string { return r.launch.Home }

// timed notes the latest Server-Timing header.
type timed struct {
	rig  *Rig
	next http.RoundTripper
}

func (t timed) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := t.next.RoundTrip(req)
	if err == nil && resp.Header.Get(api.HeaderTiming) != "" {
		t.rig.mu.Lock()
		defer t.rig.mu.Unlock()
		t.rig.timing = resp.Header.Get(api.HeaderTiming)
	}
	return resp, err
}

// Step is a part of a call, as the node timed it.
type Step struct {
	Name string
	MS   float64
}

// Steps returns those of the latest call that had any.
func (r *Rig) Steps() (steps []Step) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for part := range strings.SplitSeq(r.timing, ", ") {
		name, value, _ := strings.Cut(part, ";dur=")
		if ms, err := strconv.ParseFloat(value, 64); err == nil {
			steps = append(steps, Step{name, ms})
		}
	}
	return steps
}

// Lifetime outlasts any benchmark.
var Lifetime = new(int64(24 * 3600))

// Do runs a script that must print "ok".
func (r *Rig) Do(ctx context.Context, sandbox api.Sandbox, script string) error {
	return Succeeded(r.Run(ctx, sandbox, script))
}

// Succeeded returns an error unless a command printed "ok".
func Succeeded(result guest.Result, err error) error {
	if err == nil && (result.ExitCode != 0 || result.Stdout != "ok\n") {
		return fmt.Errorf("the command gave %+v", result)
	}
	return err
}

// AwaitDurable returns once a paused sandbox is in the repository.
func (r *Rig) AwaitDurable(ctx context.Context, id string) error {
	for {
		info, err := r.Get(ctx, id)
		if err != nil || info.Durability == api.Durable {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// Stored returns by how many MiB the repository grows during do.
func (r *Rig) Stored(do func() error) (float64, error) {
	before, beforeErr := r.repoBytes()
	err := do()
	after, afterErr := r.repoBytes()
	return float64(after-before) / (1 << 20), errors.Join(err, beforeErr, afterErr)
}

func (r *Rig) repoBytes() (total int64, err error) {
	err = filepath.Walk(r.Repo, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			total += info.Size()
		} else if errors.Is(err, fs.ErrNotExist) {
			return nil // a temporary file
		}
		return err
	})
	return total, err
}
