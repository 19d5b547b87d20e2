// Package server runs a node: the E2B-compatible API, the proxy to guests, and
// the life of the sandboxes behind them.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/runtime/detect"
	"aenv/runtime/network"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/proxy"
	"aenv/server/internal/rest"
	"aenv/server/internal/sandbox"
	"aenv/server/internal/template"
)

const (
	readyNetworks = 16
	// idleTimeout outlasts the SDKs' own, so that they never reuse a closed connection.
	idleTimeout = 640 * time.Second
	// drainTimeout is how long the last answers get when the node stops.
	drainTimeout = 2 * time.Second
)

// Endpoint is how clients reach a node.
type Endpoint struct {
	APIURL, SandboxURL, Domain, APIKey string
}

// Environ returns the variables that point an E2B SDK at the node, as NAME=VALUE.
func (e Endpoint) Environ() []string {
	return []string{"E2B_API_URL=" + e.APIURL, "E2B_SANDBOX_URL=" + e.SandboxURL, "E2B_DOMAIN=" + e.Domain, "E2B_API_KEY=" + e.APIKey}
}

// Options tie a node to its process.
type Options struct {
	// BlockServer is a command that calls blockd.Main with the arguments added to it.
	BlockServer []string
	// Ready is called once the node serves.
	Ready func(Endpoint)
	Log   *slog.Logger
}

// Run serves from a home that Setup has filled. When ctx ends it pauses every
// running sandbox, for the next Run to resume, and leaves no process behind. If
// the process is killed instead, sandboxes run on and the next Run adopts them.
func Run(ctx context.Context, c Config, options Options) (err error) {
	h, err := openHome(c)
	if err != nil {
		return err
	}
	lock, err := h.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	key, err := h.apiKey()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", c.Listen)
	if err != nil {
		return fmt.Errorf("%w (AENV_LISTEN chooses another address)", err)
	}
	defer listener.Close()
	n, err := openNode(ctx, h, options)
	if err != nil {
		return err
	}
	service := rest.Service{Sandboxes: n.sandboxes, TemplateService: n.templates.TemplateService, APIKey: key, Domain: c.Domain, Log: options.Log}
	web := &http.Server{
		Handler:           proxy.Handler(n.sandboxes.Machine, service.Handler()),
		ReadHeaderTimeout: time.Minute,
		IdleTimeout:       idleTimeout,
		ErrorLog:          slog.NewLogLogger(options.Log.Handler(), slog.LevelWarn),
	}
	defer func() {
		err = errors.Join(err, n.close())
		drain, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		if web.Shutdown(drain) != nil {
			web.Close()
		}
	}()
	if _, err := n.templates.Templates.Get(ctx, baseTemplate, template.Size{}); err != nil && !errors.Is(err, fault.ErrNotFound) && ctx.Err() == nil {
		options.Log.Error("the base template does not start", "error", err)
	}
	if ctx.Err() != nil {
		return nil
	}
	background, stop := context.WithCancel(ctx)
	var collector sync.WaitGroup
	defer collector.Wait()
	defer stop()
	collector.Go(func() { collectGarbage(background, n.repo, c.GC, options.Log) })
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	url := localURL(listener.Addr().(*net.TCPAddr))
	options.Ready(Endpoint{APIURL: url, SandboxURL: url, Domain: c.Domain, APIKey: key})
	select {
	case <-ctx.Done():
		options.Log.Info("stopping: running sandboxes are paused, and resume at the next start")
		return nil
	case <-n.host.Blocks.Done():
		return fmt.Errorf("the block server died; its log is in %s", h.path("run", "blocks"))
	case err := <-failed:
		return err
	}
}

func localURL(address *net.TCPAddr) string {
	if address.IP.IsUnspecified() {
		address = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: address.Port}
	}
	return "http://" + address.String()
}

// node is everything behind the routes.
type node struct {
	repo      *repo.Repo
	host      *machine.Host
	templates templates
	sandboxes *sandbox.Manager
}

func openNode(ctx context.Context, h home, options Options) (*node, error) {
	r, err := h.openRepo(ctx)
	if err != nil {
		return nil, err
	}
	if how, err := r.Probe(ctx); err != nil {
		return nil, err
	} else if how != "" {
		options.Log.Info("probed the repository", "repo", r.String(), "conditional_writes", how)
	}
	host, err := openHost(ctx, h, options)
	if err != nil {
		return nil, err
	}
	n := &node{repo: r, host: host}
	if n.templates, err = openTemplates(ctx, h, r, host); err == nil {
		if n.sandboxes, err = sandbox.Open(ctx, n.sandboxOptions(h)); err != nil {
			n.templates.close()
		}
	}
	if err != nil {
		// Sandboxes may be running, so the block server stays.
		host.Networks.Close()
		host.Blocks.Close()
		return nil, err
	}
	return n, nil
}

func (n *node) sandboxOptions(h home) sandbox.Options {
	return sandbox.Options{
		Host: n.host, Templates: n.templates.Templates, Repo: n.repo, Dir: h.path("sandboxes"), Log: n.host.Log,
		AutoPause: h.Sandbox.AutoPause, AutoPauseRetention: h.Sandbox.AutoPauseRetention.Duration,
		SnapshotRetention: h.Sandbox.SnapshotRetention.Duration,
		CommitDelay:       h.Storage.CommitDelay.Duration, GuestTimeout: h.Sandbox.GuestTimeout.Duration,
	}
}

func openHost(ctx context.Context, h home, options Options) (*machine.Host, error) {
	kernel, choices, err := h.vmOptions()
	if err != nil {
		return nil, err
	}
	rt, why, err := detect.Choose(ctx, choices)
	if err != nil {
		return nil, err
	}
	options.Log.Info(why)
	if err := os.MkdirAll(h.path("run", "vms"), 0o700); err != nil {
		return nil, err
	}
	blocks, err := blockd.Start(ctx, options.BlockServer, blockd.Config{
		Repo: h.Repo, RunDir: h.path("run", "blocks"), StagingDir: h.path("staging"), CacheDir: h.path("cache"),
		CacheBytes: int64(h.Storage.CacheSize), StagingBytes: int64(h.Storage.StagingSize), ReadDeadline: h.Storage.ReadDeadline.Duration,
		Registry: h.Registry,
	})
	if err != nil {
		return nil, err
	}
	return &machine.Host{
		Runtime: rt, Kernel: kernel, Blocks: blocks, Networks: network.NewPool(readyNetworks),
		Dir: h.path("run", "vms"), Timeout: h.Sandbox.StartTimeout.Duration, Log: options.Log,
	}, nil
}

func (n *node) close() error {
	n.templates.close()
	running := n.sandboxes.Close()
	n.host.Wait()
	n.host.Networks.Close()
	defer n.host.Blocks.Close()
	select {
	case <-n.host.Blocks.Done():
		return n.host.Reap() // their memory and disks are gone
	default:
	}
	if running > 0 {
		return fmt.Errorf("%d sandboxes could not be paused, and run on until the next start adopts them", running)
	}
	ctx, cancel := context.WithTimeout(context.Background(), n.host.Timeout)
	defer cancel()
	return n.host.Blocks.Shutdown(ctx)
}
