package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	mathrand "math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	"aenv/internal/cluster"
	"aenv/server/launch"
)

const (
	lease     = 30 * time.Second
	templates = 1000 // of which each node has 32
)

// plane is a scheduler with its etcd, a gateway, and nodes that only answer.
type plane struct {
	scheduler *exec.Cmd
	gateway   *launch.Node
	caller    *cluster.Caller
	store     *cluster.Store
	address   string // of all nodes
	members   []*cluster.Membership
	keeping   sync.WaitGroup
}

// with starts one without nodes, and removes it after use.
func with(ctx context.Context, server string, use func(context.Context, *plane) error) error {
	token, p := rand.Text()+rand.Text(), new(plane)
	secret, err := cluster.NewSecret(token)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "aenv-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	nodes, err := tls.Listen("tcp", "127.0.0.1:0", secret.TLS())
	if err != nil {
		return err
	}
	defer nodes.Close()
	p.address = nodes.Addr().String()
	go func() { _ = http.Serve(nodes, http.HandlerFunc(created)) }() // it returns at Close

	port := 20_000 + mathrand.IntN(10_000) // below those that the kernel hands out
	address := fmt.Sprint("127.0.0.1:", port)
	env := []string{"AENV_CLUSTER_TOKEN=" + token, "AENV_SCHEDULERS=" + address, "AENV_SCHEDULER_LISTEN=" + address, "AENV_API_KEY=" + rand.Text(), "AENV_HOME=" + dir}
	p.scheduler = exec.Command(server, "scheduler")
	p.scheduler.Env = env
	if err := p.scheduler.Start(); err != nil {
		return err
	}
	defer func() { _, _ = p.scheduler.Process.Kill(), p.scheduler.Wait() }()
	starting, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if p.gateway, err = launch.Start(starting, launch.Options{Server: server, Args: []string{"gateway"}, Home: dir, Env: env, Log: io.Discard}); err != nil {
		return fmt.Errorf("a gateway, with a scheduler on %s: %w", address, err)
	}
	defer p.gateway.Kill()
	if p.store, err = cluster.Dial(cluster.Etcd{Endpoints: []string{"https://" + net.JoinHostPort("127.0.0.1", fmt.Sprint(port+1))}, TLS: secret.TLS()}); err != nil {
		return err
	}
	defer p.store.Close()
	p.caller = &cluster.Caller{Transport: secret.Transport(), Schedulers: []string{address}}
	ctx, stop := context.WithCancel(ctx)
	defer p.keeping.Wait()
	defer stop()
	return use(ctx, p)
}

func created(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintf(w, `{"sandboxID":%q}`, strings.ToLower(rand.Text()))
}

func anyTemplate() string { return fmt.Sprint("task-", mathrand.IntN(templates), ":default") }

// grow adds nodes, whose load is different at every report.
func (p *plane) grow(ctx context.Context, count int) error {
	quiet, had := slog.New(slog.DiscardHandler), len(p.members)
	p.members = slices.Grow(p.members, count-had)[:count]
	var joining errgroup.Group
	joining.SetLimit(workers)
	for i := had; i < count; i++ {
		self := cluster.Member{ID: rand.Text(), Address: p.address, Identity: "simulated", CPUs: 96, TotalMemory: 768 << 30}
		for range 32 {
			self.Templates = append(self.Templates, anyTemplate())
		}
		describe := func() cluster.Member {
			self.FreeMemory = self.TotalMemory/4 + mathrand.Int64N(self.TotalMemory/2)
			return self
		}
		joining.Go(func() (err error) {
			if p.members[i], err = p.store.Join(ctx, describe(), lease, quiet); err == nil {
				p.keeping.Go(func() {
					p.members[i].Keep(ctx, cluster.Hooks{Describe: describe, Doubt: func() {}, Regain: func(context.Context) error { return nil }, Log: quiet})
				})
			}
			return err
		})
	}
	return joining.Wait()
}

// whole fails if a node's lease is in doubt.
func (p *plane) whole() error {
	if slices.ContainsFunc(p.members, func(m *cluster.Membership) bool { return !m.Safe() }) {
		return errors.New("a node could not renew its lease")
	}
	return nil
}

// memory is what the scheduler with its etcd, and the gateway, hold in MiB.
func (p *plane) memory() (scheduler, gateway float64, err error) {
	resident := func(pid int) float64 {
		process, failed := procfs.NewProc(pid)
		stat, unread := process.Stat()
		err = cmp.Or(err, failed, unread)
		return float64(stat.ResidentMemory()) / (1 << 20)
	}
	scheduler, gateway = resident(p.scheduler.Process.Pid), resident(p.gateway.PID())
	return scheduler, gateway, err
}
