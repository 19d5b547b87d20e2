// Package control measures a cluster's control plane under simulated nodes.
package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/bench/internal/report"
	"aenv/internal/cluster"
	"aenv/server/api"
)

const (
	// Few is how many nodes the baseline has.
	Few     = 10
	workers = 64
	// recordBytes is about what the record of a sandbox without variables takes.
	recordBytes = 1200
)

// Options size the run.
type Options struct {
	Server                string // the aenv-server program
	Nodes, Claims, Rounds int
	Time                  time.Duration
	Progress              io.Writer
}

// measure is a call that is made as often as it can be.
type measure struct {
	name string
	call func(context.Context) error
}

// Run returns each rate with many nodes beside that with few.
func Run(ctx context.Context, o Options) (*report.Report, error) {
	r := report.New(fmt.Sprintf("a scheduler with its etcd, a gateway, %d simulated nodes and %d clients, all on this host", o.Nodes, workers))
	return r, with(ctx, o.Server, func(ctx context.Context, p *plane) error {
		web := &http.Transport{MaxIdleConnsPerHost: workers}
		measures := []measure{
			{"nothing", func(context.Context) error { time.Sleep(o.Time); return nil }},
			{"placements", func(ctx context.Context) error {
				_, err := p.caller.Place(ctx, cluster.Wish{Template: anyTemplate()})
				return err
			}},
			{"creates at the gateway", func(ctx context.Context) error { return p.create(ctx, web, "") }},
			{"creates with an idempotency key", func(ctx context.Context) error { return p.create(ctx, web, rand.Text()) }},
		}
		var calls, writes [2][][]float64
		for side, nodes := range []int{Few, o.Nodes} {
			fmt.Fprintln(o.Progress, "measuring with", nodes, "nodes")
			if err := p.grow(ctx, nodes); err != nil {
				return err
			}
			calls[side], writes[side] = make([][]float64, len(measures)), make([][]float64, len(measures))
			for range o.Rounds {
				for i, m := range measures {
					called, written, err := p.rate(ctx, m.call, func(_ int64, took time.Duration) bool { return took < o.Time })
					if err != nil {
						return fmt.Errorf("%s: %w", m.name, err)
					}
					calls[side][i], writes[side][i] = append(calls[side][i], called), append(writes[side][i], written)
				}
			}
		}
		few := fmt.Sprint("with ", Few, " nodes")
		r.Add("etcd writes by the nodes' reports", "1/s", writes[1][0], few, writes[0][0])
		for i, m := range measures[1:] {
			r.Add(m.name, "1/s", calls[1][i+1], few, calls[0][i+1])
			r.Add("etcd writes meanwhile", "1/s", writes[1][i+1], "by the reports alone", writes[1][0])
		}
		fmt.Fprintln(o.Progress, "entering", o.Claims, "paused sandboxes")
		return p.measureClaims(ctx, r, o.Claims)
	})
}

// rate returns the calls and the writes to etcd in a second.
func (p *plane) rate(ctx context.Context, call func(context.Context) error, more func(int64, time.Duration) bool) (calls, writes float64, err error) {
	before, err := p.store.Revision(ctx)
	if err != nil {
		return 0, 0, err
	}
	var done atomic.Int64
	var clients errgroup.Group
	start := time.Now()
	for range workers {
		clients.Go(func() error {
			for ; more(done.Load(), time.Since(start)); done.Add(1) {
				if err := call(ctx); err != nil {
					return err
				}
			}
			return nil
		})
	}
	failed := clients.Wait()
	after, err := p.store.Revision(ctx)
	took := time.Since(start).Seconds()
	return float64(done.Load()) / took, float64(after-before) / took, cmp.Or(failed, err, p.whole())
}

func (p *plane) create(ctx context.Context, web http.RoundTripper, key string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.gateway.URL()+"/v2/sandboxes", strings.NewReader(`{"templateID":"`+anyTemplate()+`"}`))
	if err != nil {
		return err
	}
	if req.Header.Set(api.HeaderAPIKey, p.gateway.APIKey()); key != "" {
		req.Header.Set(api.HeaderIdempotency, key)
	}
	resp, err := web.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusCreated {
		return fmt.Errorf("%s: %s", resp.Status, body)
	}
	return err
}

// measureClaims writes what nodes do when a pause has become durable.
func (p *plane) measureClaims(ctx context.Context, r *report.Report, count int) error {
	scheduler, gateway, err := p.memory()
	if err != nil {
		return err
	}
	var turn atomic.Int64
	offer := &cluster.Offer{Identity: "simulated", Template: anyTemplate(), Record: fmt.Appendf(nil, "%q", strings.Repeat("x", recordBytes))}
	calls, writes, err := p.rate(ctx, func(ctx context.Context) error {
		m := p.members[int(turn.Add(1))%len(p.members)]
		return m.Change(ctx, strings.ToLower(rand.Text()[:16])+m.Slot, func(*cluster.Claim) (*cluster.Claim, error) {
			return &cluster.Claim{Node: m.ID, Offer: offer}, nil
		})
	}, func(done int64, _ time.Duration) bool { return done < int64(count) })
	if err != nil {
		return fmt.Errorf("claims: %w", err)
	}
	r.Add("changes of a claim", "1/s", []float64{calls}, "all etcd writes meanwhile", []float64{writes})
	schedulerAfter, gatewayAfter, err := p.memory()
	r.Add(fmt.Sprint("scheduler and etcd with ", count, " claims"), "MiB", []float64{schedulerAfter}, "with none", []float64{scheduler})
	r.Add(fmt.Sprint("gateway with ", count, " claims"), "MiB", []float64{gatewayAfter}, "with none", []float64{gateway})
	return err
}
