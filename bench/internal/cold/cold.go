// Package cold measures how a node with an empty cache starts a sandbox from S3,
// beside the same node once it is warm.
package cold

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"aenv/bench/internal/report"
	"aenv/bench/internal/settle"
	"aenv/repo/store/oss/osstest"
	"aenv/server/api"
	"aenv/server/client"
	"aenv/server/launch"
)

const (
	// template is not "base", which a node looks up as it starts.
	template = "task"
	prefix   = "repo"
	// firstCommand is not the one that a template's working set is recorded with.
	firstCommand = `python3 -c 'print("ok")'`
	// quiet is how long the store must be left alone for a node to count as idle.
	quiet = 500 * time.Millisecond
)

// Options say what to measure.
type Options struct {
	Server, Kernel, Base string // as for aenv-server setup
	Runtime              string
	ImageMiB             int64
	Latency              time.Duration
	Rounds               int
	Progress             io.Writer
}

type bench struct {
	Options
	dir   string
	proxy *osstest.Proxy

	cold, warm series
}

// series holds one value for each round.
type series struct{ ms, create, command, requests, mib []float64 }

// Run starts an S3 server and its nodes in a temporary directory, measures them
// and removes them.
func Run(ctx context.Context, o Options) (_ *report.Report, err error) {
	b := &bench{Options: o}
	if b.dir, err = os.MkdirTemp("", "aenv-bench-"); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(b.dir)) }()
	if err := osstest.Setenv(); err != nil {
		return nil, err
	}
	s3, err := osstest.Start(ctx, filepath.Join(b.dir, "s3"))
	if err != nil {
		return nil, err
	}
	defer s3.Close()
	if b.proxy, err = osstest.NewProxy(s3); err != nil {
		return nil, err
	}
	defer b.proxy.Close()

	fmt.Fprintln(o.Progress, "importing the image")
	imageBytes, err := b.importImage(ctx, s3.Location(prefix))
	if err != nil {
		return nil, err
	}
	fmt.Fprintln(o.Progress, "booting it on another node")
	if err := b.onNewNode(ctx, func(c *client.Client) error { return b.sample(ctx, c, new(series)) }); err != nil {
		return nil, err
	}
	syscall.Sync()
	b.proxy.SetLatency(o.Latency)
	for round := range o.Rounds {
		fmt.Fprintf(o.Progress, "round %d of %d\n", round+1, o.Rounds)
		if err := b.round(ctx); err != nil {
			return nil, err
		}
	}
	return b.report(imageBytes), nil
}

// round takes a new node's first sandbox as cold, and its third as warm.
func (b *bench) round(ctx context.Context) error {
	var early atomic.Bool
	b.proxy.SetPlan(func(r osstest.Request) osstest.Fault {
		if r.Kind == osstest.Get && (strings.HasPrefix(r.Key, prefix+"/packs/") || strings.HasPrefix(r.Key, prefix+"/manifests/")) {
			early.Store(true)
		}
		return osstest.None
	})
	return b.onNewNode(ctx, func(c *client.Client) error {
		b.awaitIdle()
		if b.proxy.SetPlan(nil); early.Load() {
			return errors.New("the new node is not cold: it read a snapshot as it started")
		}
		for _, into := range []*series{&b.cold, new(series), &b.warm} {
			if err := b.sample(ctx, c, into); err != nil {
				return err
			}
		}
		return nil
	})
}

// onNewNode runs a node that shares only the bucket with any other.
func (b *bench) onNewNode(ctx context.Context, use func(*client.Client) error) (err error) {
	log, err := os.Create(filepath.Join(b.dir, "node.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	options := launch.Options{
		Server: b.Server, Home: filepath.Join(b.dir, "home"), Log: log,
		Env: []string{"AENV_RUNTIME=" + b.Runtime, "AENV_REPO=" + b.proxy.Location(prefix)},
	}
	defer func() {
		if text, _ := os.ReadFile(log.Name()); err != nil && ctx.Err() == nil {
			err = fmt.Errorf("%w\nthe node's log ends:\n%s", err, text[max(0, len(text)-2000):])
		}
	}()
	if err := launch.Setup(options, b.Kernel, ""); err != nil {
		return err
	}
	node, err := launch.Start(ctx, options)
	if err != nil {
		return err
	}
	c := client.New(node.URL(), node.APIKey())
	defer c.Close()
	return errors.Join(use(c), node.Stop(), os.RemoveAll(options.Home))
}

// sample times a create and a first command, and counts all traffic that they
// cause, also after the command has ended.
func (b *bench) sample(ctx context.Context, c *client.Client, into *series) error {
	b.awaitIdle()
	settle.Memory()
	b.proxy.ResetStats()
	start := time.Now()
	sandbox, err := c.Create(ctx, api.NewSandbox{TemplateID: template, Timeout: new(int64(3600))})
	if err != nil {
		return err
	}
	created := time.Since(start).Seconds() * 1000
	result, err := c.Run(ctx, sandbox, firstCommand)
	total := time.Since(start).Seconds() * 1000
	into.ms, into.create, into.command = append(into.ms, total), append(into.create, created), append(into.command, total-created)
	if err == nil && (result.ExitCode != 0 || result.Stdout != "ok\n") {
		err = fmt.Errorf("the command gave %+v", result)
	}
	traffic := b.awaitIdle()
	into.requests = append(into.requests, float64(traffic.Requests))
	into.mib = append(into.mib, float64(traffic.BytesOut)/(1<<20))
	return errors.Join(err, c.Delete(ctx, sandbox.SandboxID))
}

func (b *bench) awaitIdle() osstest.Count {
	for {
		before := b.proxy.Stats().Total
		if time.Sleep(quiet + b.Latency); b.proxy.Stats().Total == before {
			return before
		}
	}
}

func (b *bench) report(imageBytes int64) *report.Report {
	r := report.New(fmt.Sprintf("runtime %s; versitygw on loopback, with %s added to every request", b.Runtime, b.Latency))
	extra := make([]float64, len(b.cold.ms))
	for i := range extra {
		extra[i] = b.cold.ms[i] - b.warm.ms[i]
	}
	r.Add("cold create + first Python command", "ms", b.cold.ms, "warm", b.warm.ms)
	r.Add("cold less warm, in each round", "ms", extra, "warm", b.warm.ms)
	r.Add("requests when cold", "count", b.cold.requests, "warm", b.warm.requests)
	r.Add("fetched when cold", "MiB", b.cold.mib, "files in the image", []float64{float64(imageBytes) / (1 << 20)})
	r.AddStep("cold", "create", b.cold.create)
	r.AddStep("cold", "command", b.cold.command)
	r.AddStep("warm", "create", b.warm.create)
	r.AddStep("warm", "command", b.warm.command)
	return r
}
