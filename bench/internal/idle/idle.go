// Package idle measures the memory that an idle policy saves while rollouts wait for a model.
package idle

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	"aenv/bench/internal/report"
	"aenv/bench/internal/rig"
	"aenv/bench/internal/settle"
	"aenv/server/api"
)

// step is what a rollout does between two answers of the model. It needs all its earlier steps' files.
const step = `python3 -c '
import json, random
for earlier in range(%[1]d):
    json.load(open(f"{earlier}.json"))
json.dump([random.random() for _ in range(1000)], open("%[1]d.json", "w"))
print("ok")'`

const samplePeriod = 100 * time.Millisecond

// Options say what to measure.
type Options struct {
	rig.Options
	Rollouts, Steps int
	// Think is the mean wait before a step. Each is from half of that to one and a half.
	Think     time.Duration
	IdlePause int64 // seconds
}

// outcome is of one group of rollouts.
type outcome struct {
	// The integrals over time, in GiB-seconds, of what the host's free and available memory have lost.
	free, available float64
	steps           []float64 // in ms
}

// Run starts a node in a temporary directory, runs the same group on it without and with
// the policy, and removes it. It goes by the whole host's memory, so nothing else should run.
func Run(ctx context.Context, o Options) (r *report.Report, err error) {
	err = rig.With(ctx, o.Options, func(node *rig.Rig) error {
		var outcomes [2]outcome
		for i, policy := range []int64{0, o.IdlePause} {
			fmt.Fprintf(o.Progress, "a group with idlePauseSeconds %d\n", policy)
			if outcomes[i], err = group(ctx, o, node, policy); err != nil {
				return err
			}
		}
		nodes, err := node.Nodes(ctx)
		if err != nil {
			return err
		}
		r = report.New(fmt.Sprintf("%s; %d rollouts of %d steps, each after %s on average; paused after %d s", nodes[0].Runtime, o.Rollouts, o.Steps, o.Think, o.IdlePause))
		const baseline = "without the policy"
		without, with := outcomes[0], outcomes[1]
		r.Add("taken from available memory", "GiB·s", []float64{with.available}, baseline, []float64{without.available})
		r.Add("taken from free memory, so with all caches", "GiB·s", []float64{with.free}, baseline, []float64{without.free})
		r.Add("a step", "ms", with.steps, baseline, without.steps)
		return nil
	})
	return r, err
}

func group(ctx context.Context, o Options, node *rig.Rig, policy int64) (out outcome, err error) {
	if err := settle.PageCache(); err != nil {
		return out, err
	}
	if err := node.Start(ctx, "[pool]\nsandboxes = {base = 0}\n"); err != nil {
		return out, err
	}
	// One sandbox stays throughout, so that neither group pays for the template's pages.
	source, err := node.Create(ctx, api.NewSandbox{TemplateID: "base", Timeout: rig.Lifetime})
	if err != nil {
		return out, err
	}
	defer func() { err = errors.Join(err, node.Delete(ctx, source.SandboxID)) }()
	if err := node.Do(ctx, source, fmt.Sprintf(step, 0)); err != nil {
		return out, err
	}
	settle.CPU()
	weighing, stop := context.WithCancel(ctx)
	var scale errgroup.Group
	scale.Go(func() error { return out.weigh(weighing) })
	var mu sync.Mutex
	var rollouts errgroup.Group
	for i := range o.Rollouts {
		rollouts.Go(func() error {
			steps, err := rollout(ctx, o, node, policy, rand.New(rand.NewPCG(1, uint64(i))))
			mu.Lock()
			defer mu.Unlock()
			out.steps = append(out.steps, steps...)
			return err
		})
	}
	err = rollouts.Wait()
	stop()
	err = errors.Join(err, scale.Wait())
	return out, err
}

func rollout(ctx context.Context, o Options, node *rig.Rig, policy int64, random *rand.Rand) (steps []float64, err error) {
	sandbox, err := node.Create(ctx, api.NewSandbox{TemplateID: "base", Timeout: rig.Lifetime, IdlePause: &policy})
	if err != nil {
		return nil, err
	}
	for n := 0; n < o.Steps && err == nil; n++ {
		select {
		case <-time.After(o.Think/2 + time.Duration(random.Int64N(int64(o.Think)))):
		case <-ctx.Done():
		}
		start := time.Now()
		err = node.Do(ctx, sandbox, fmt.Sprintf(step, n))
		steps = append(steps, time.Since(start).Seconds()*1000)
	}
	return steps, errors.Join(err, node.Delete(ctx, sandbox.SandboxID))
}

// weigh sums until ctx ends.
func (out *outcome) weigh(ctx context.Context) error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	first, err := proc.Meminfo()
	for last := time.Now(); err == nil && ctx.Err() == nil; {
		time.Sleep(samplePeriod)
		var now procfs.Meminfo
		if now, err = proc.Meminfo(); err == nil {
			weight := time.Since(last).Seconds() / (1 << 20)
			last = time.Now()
			out.free += (float64(*first.MemFree) - float64(*now.MemFree)) * weight
			out.available += (float64(*first.MemAvailable) - float64(*now.MemAvailable)) * weight
		}
	}
	return err
}
