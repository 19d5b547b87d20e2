// Package rollouts measures what a group of rollouts costs when they do real work.
package rollouts

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/bench/internal/report"
	"aenv/bench/internal/rig"
	"aenv/internal/guestram"
	"aenv/server/api"
)

const project = "/usr/local/lib/python3*/dist-packages/pandas"

// steps are what each rollout does. $ROLLOUT differs between them.
var steps = []struct{ name, script string }{
	{"import", `python3 -c "import pandas; assert pandas.Series([1, $ROLLOUT]).sum() == 1 + $ROLLOUT"`},
	{"test", `cd ` + project + ` && python3 -m pytest -q --noconftest tests/reshape/test_union_categoricals.py -k 'ordered or sort' >&2`},
	{"edit", `cd ` + project + ` && sed -i "1i # changed by rollout $ROLLOUT" core/frame.py && grep -rq "rollout $ROLLOUT" core`},
	{"install", `pip install -q --no-index --no-deps /opt/wheels/*.whl && python3 -c "import yaml"`},
}

const (
	// thinkTime passes between the end of a step and its weighing.
	thinkTime    = 5 * time.Second
	baselineName = "the baseline release"
)

// Options say what to measure. Base must be the image that `make bench-real` builds.
type Options struct {
	rig.Options
	// First is the size of the image's first group, and Rollouts that of the next. Either may be zero.
	First, Rollouts int
	// LearnTime passes between two groups.
	LearnTime time.Duration
	// Disks is the nodes' setting of that name.
	Disks string
	// Rounds is how often the basic operations are timed afterwards.
	Rounds int
	// Baseline, if set, is another release's aenv-server, which runs one group too.
	Baseline string
}

// cost is what a group took, with one sample for each rollout.
type cost struct {
	held, private  []float64 // in MiB, the mean over the steps
	pause, durable []float64 // in ms, likewise
	stored         []float64 // in MiB; one sample, the mean over the rollouts
	own            []float64 // what its own commits stored, without the warming of the template meanwhile
}

// Run measures each release on a node of its own, in a temporary directory.
func Run(ctx context.Context, o Options) (r *report.Report, err error) {
	err = rig.With(ctx, o.Options, func(node *rig.Rig) (err error) {
		if o.Baseline == "" {
			r, err = compare(ctx, o, node)
			return err
		}
		other := o.Options
		other.Server, other.Keep = o.Baseline, ""
		return rig.With(ctx, other, func(baseline *rig.Rig) (err error) {
			r, err = compare(ctx, o, node, baseline)
			return err
		})
	})
	return r, err
}

// compare is given this release's node, and then the baseline's if there is one.
func compare(ctx context.Context, o Options, nodes ...*rig.Rig) (*report.Report, error) {
	for _, node := range nodes {
		if err := node.Start(ctx, o.config()); err != nil {
			return nil, err
		}
	}
	about, err := nodes[0].Nodes(ctx)
	if err != nil {
		return nil, err
	}
	var later, baseline cost
	first, err := runGroup(ctx, o, nodes[0], 0, o.First)
	learnt := time.Now().Add(o.LearnTime)
	if err == nil && len(nodes) > 1 {
		baseline, err = runGroup(ctx, o, nodes[1], 0, max(o.First, o.Rollouts))
	}
	if err == nil && o.Rollouts > 0 {
		time.Sleep(time.Until(learnt))
		later, err = runGroup(ctx, o, nodes[0], o.First, o.Rollouts)
	}
	if err != nil {
		return nil, err
	}
	r := report.New(fmt.Sprintf("%s; guests of %d vCPUs and %d MiB; groups of %d and %d", about[0].Runtime, o.CPUs, o.MemoryMB, o.First, o.Rollouts))
	first.report(r, "first group", baseline)
	later.report(r, "later group", baseline)
	if o.Rounds > 0 {
		err = compareBasics(ctx, o, r, nodes)
	}
	return r, err
}

// config keeps pooled machines from taking a share of the pages, and commits from waiting.
func (o Options) config() string {
	return fmt.Sprintf("[storage]\ncommit_delay = \"0s\"\ndisks = %q\n[pool]\nvmms = 0\nsandboxes = {base = 0}\n", o.Disks)
}

func (c cost) report(r *report.Report, group string, baseline cost) {
	r.Add(group+": guest memory held by a sandbox", "MiB", c.held, baselineName, baseline.held).Target = 0.333
	r.Add(group+": of that, private", "MiB", c.private, baselineName, baseline.private)
	r.Add(group+": stored by a rollout", "MiB", c.stored, baselineName, baseline.stored).Target = 0.2
	r.Add(group+": of that, by its own commits", "MiB", c.own, baselineName, baseline.stored)
	r.Add(group+": a pause", "ms", c.pause, baselineName, baseline.pause)
	r.Add(group+": a pause until durable", "ms", c.durable, baselineName, baseline.durable).Target = 1.1
}

// group is some rollouts that take each step together.
type group struct {
	Options
	cost
	ctx       context.Context
	node      *rig.Rig
	sandboxes []api.Sandbox
}

func runGroup(ctx context.Context, o Options, node *rig.Rig, firstNumber, size int) (_ cost, err error) {
	samples := func() []float64 { return make([]float64, size) }
	g := &group{Options: o, ctx: ctx, node: node, cost: cost{samples(), samples(), samples(), samples(), make([]float64, 1), samples()}}
	defer func() {
		for _, sandbox := range g.sandboxes {
			err = errors.Join(err, node.Delete(ctx, sandbox.SandboxID))
		}
	}()
	if size == 0 {
		return cost{}, nil
	}
	for i := range size {
		sandbox, err := node.Create(ctx, api.NewSandbox{TemplateID: "base", Timeout: rig.Lifetime, EnvVars: map[string]string{"ROLLOUT": fmt.Sprint(firstNumber + i)}})
		if err != nil {
			return cost{}, err
		}
		g.sandboxes = append(g.sandboxes, sandbox)
	}
	for _, step := range steps {
		fmt.Fprintf(o.Progress, "%d rollouts: %s\n", size, step.name)
		if err := g.step(step.script); err != nil {
			return cost{}, fmt.Errorf("step %s: %w", step.name, err)
		}
	}
	for i, sandbox := range g.sandboxes {
		if info, err := node.Weigh(ctx, sandbox.SandboxID); err != nil {
			return cost{}, err
		} else if info.Usage != nil { // which the baseline does not measure
			g.own[i] = float64(info.Usage.StoredBytes) / (1 << 20)
		}
	}
	return g.cost, nil
}

// step runs a script in all sandboxes at once, weighs them, and pauses one after the other.
func (g *group) step(script string) error {
	var all errgroup.Group
	for _, sandbox := range g.sandboxes {
		if _, err := g.node.Connect(g.ctx, sandbox.SandboxID, api.Connect{Timeout: rig.Lifetime}); err != nil {
			return err
		}
	}
	for _, sandbox := range g.sandboxes {
		all.Go(func() error { return g.node.Do(g.ctx, sandbox, script+" && echo ok") })
	}
	if err := all.Wait(); err != nil {
		return err
	}
	time.Sleep(thinkTime)
	share, uses := 1/float64(len(steps)), make([]guestram.Use, len(g.sandboxes))
	for i, sandbox := range g.sandboxes {
		var err error
		if uses[i], err = guestram.Of(g.node.Home(), sandbox.SandboxID, g.MemoryMB); err != nil {
			return err
		}
		g.held[i] += share * uses[i].Held
		g.private[i] += share * uses[i].Private
	}
	for i, sandbox := range g.sandboxes {
		var paused, durable time.Duration
		stored, err := g.node.Stored(func() error {
			start := time.Now()
			if err := g.node.Pause(g.ctx, sandbox.SandboxID); err != nil {
				return err
			}
			paused = time.Since(start)
			defer func() { durable = time.Since(start) }()
			return g.node.AwaitDurable(g.ctx, sandbox.SandboxID)
		})
		if err != nil {
			return err
		}
		g.stored[0] += stored / float64(len(g.sandboxes))
		g.pause[i] += share * paused.Seconds() * 1000
		g.durable[i] += share * durable.Seconds() * 1000
		if g.Verbose {
			fmt.Fprintf(g.Progress, "  held %.1f MiB, private %.1f, unshared %.1f, stored %.1f; pause %s, durable %s\n",
				uses[i].Held, uses[i].Private, uses[i].Unshared, stored, paused, durable)
		}
	}
	return nil
}
