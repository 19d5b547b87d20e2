// Package density measures how much of the host's memory running sandboxes take,
// and how much of what a guest frees the host gets back.
package density

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	"aenv/bench/internal/report"
	"aenv/bench/internal/rig"
	"aenv/bench/internal/settle"
	"aenv/server/api"
)

// job differs for each sandbox in what it imports, computes and writes.
const job = `python3 -c '
import importlib, json, random
random.seed(%d)
for name in random.sample("argparse collections csv dataclasses datetime decimal hashlib logging pathlib sqlite3 statistics textwrap".split(), 3):
    importlib.import_module(name)
rows = sorted([random.random(), str(random.getrandbits(64))] for _ in range(random.randint(5000, 10000)))
with open("result.json", "w") as out:
    out.write(json.dumps(rows))
print("ok")'`

// Options say what to measure.
type Options struct {
	rig.Options
	Sandboxes int
}

type bench struct {
	Options
	ctx    context.Context
	rig    *rig.Rig
	report *report.Report
	empty  procfs.Meminfo // before the node's start
}

// Run starts a node in a temporary directory, measures it and removes it. It goes by
// the whole host's memory, so it empties the host's page cache first, and nothing
// else should run meanwhile.
func Run(ctx context.Context, o Options) (*report.Report, error) {
	b := &bench{Options: o, ctx: ctx}
	err := rig.With(ctx, o.Options, func(r *rig.Rig) error {
		b.rig = r
		if err := r.Start(ctx, "[pool]\nvmms = 0\nsandboxes = {base = 0}\n"); err != nil {
			return err
		}
		nodes, err := r.Nodes(ctx)
		if err != nil {
			return err
		}
		b.report = report.New(fmt.Sprintf("%s; guests of %d vCPUs and %d MiB", nodes[0].Runtime, o.CPUs, o.MemoryMB))
		if err := b.balloon(); err != nil || o.Sandboxes == 0 {
			return err
		}
		return b.crowd()
	})
	return b.report, err
}

func meminfo() (procfs.Meminfo, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return procfs.Meminfo{}, err
	}
	return proc.Meminfo()
}

func (b *bench) create() (api.Sandbox, error) {
	return b.rig.Create(b.ctx, api.NewSandbox{TemplateID: "base", Timeout: rig.Lifetime})
}

func (b *bench) crowd() (err error) {
	if err := b.rig.Stop(); err != nil {
		return err
	}
	if err := settle.PageCache(); err != nil {
		return err
	}
	settle.CPU()
	if b.empty, err = meminfo(); err != nil {
		return err
	}
	if err := b.rig.Start(b.ctx, ""); err != nil {
		return err
	}
	sandboxes := make([]api.Sandbox, b.Sandboxes)
	each := func(what string, do func(i int, id string) error) error {
		fmt.Fprintln(b.Progress, what)
		var group errgroup.Group
		group.SetLimit(4)
		for i := range sandboxes {
			group.Go(func() error { return do(i, sandboxes[i].SandboxID) })
		}
		return group.Wait()
	}
	defer func() {
		err = errors.Join(err, each("deleting", func(_ int, id string) error {
			if id == "" {
				return nil
			}
			return b.rig.Delete(b.ctx, id)
		}))
	}()

	if err := each("creating", func(i int, _ string) (err error) {
		if sandboxes[i], err = b.create(); err != nil {
			return err
		}
		return b.rig.Do(b.ctx, sandboxes[i], "echo ok")
	}); err != nil {
		return err
	}
	if err := b.weigh("after a first command", 15); err != nil {
		return err
	}

	if err := each("running jobs, pausing and resuming", func(i int, id string) error {
		if err := errors.Join(b.rig.Do(b.ctx, sandboxes[i], fmt.Sprintf(job, i)), b.rig.Pause(b.ctx, id)); err != nil {
			return err
		}
		if err := b.rig.AwaitDurable(b.ctx, id); err != nil {
			return err
		}
		if _, err := b.rig.Connect(b.ctx, id, api.Connect{Timeout: rig.Lifetime}); err != nil {
			return err
		}
		return b.rig.Do(b.ctx, sandboxes[i], "test -s result.json && echo ok")
	}); err != nil {
		return err
	}
	return b.weigh("after a job, a durable pause and a resume", 10)
}

// weigh adds the overcommit, once counting every cache and once without those that
// the kernel can drop.
func (b *bench) weigh(when string, target float64) error {
	time.Sleep(12 * time.Second) // for every guest to have been sampled
	now, err := meminfo()
	if err != nil {
		return err
	}
	name := fmt.Sprintf("promised to %d sandboxes %s", b.Sandboxes, when)
	promised := []float64{float64(int64(b.Sandboxes) * b.MemoryMB)}
	less := func(before, after *uint64) []float64 { return []float64{(float64(*before) - float64(*after)) / 1024} }
	b.report.Add(name, "MiB", promised, "taken from the host's free memory", less(b.empty.MemFree, now.MemFree)).Floor = target
	b.report.Add(name, "MiB", promised, "taken from its available memory", less(b.empty.MemAvailable, now.MemAvailable))
	if b.Verbose {
		text, _ := os.ReadFile("/proc/meminfo")
		fmt.Fprintf(b.Progress, "%s", text)
	}
	return nil
}
