package rollouts

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"aenv/bench/internal/report"
	"aenv/bench/internal/rig"
	"aenv/server/api"
)

const (
	dirty     = "head -c 32M /dev/urandom >/dev/shm/dirty"
	readImage = "tar cf - /usr/lib /usr/bin 2>/dev/null | wc -c >&2"
)

// basics are the times of one release that sharing must not make worse, in ms.
type basics struct {
	node                           *rig.Rig
	cold, resume, pause, durable   []float64
	readPause, readResume, readRun []float64
}

func since(start time.Time) float64 { return time.Since(start).Seconds() * 1000 }

// compareBasics measures the nodes in turns. The first round is thrown away, and teaches the templates.
func compareBasics(ctx context.Context, o Options, r *report.Report, nodes []*rig.Rig) error {
	all := make([]basics, 2)
	for round := range o.Rounds + 1 {
		fmt.Fprintf(o.Progress, "basics: round %d of %d\n", round, o.Rounds)
		for i, node := range nodes {
			if all[i].node = node; round == 1 {
				all[i] = basics{node: node}
			}
			if err := all[i].round(ctx, o.config()); err != nil {
				return err
			}
		}
		if round == 0 {
			time.Sleep(o.LearnTime)
		}
	}
	ours, theirs := all[0], all[1]
	r.Add("create + first command, with an empty cache", "ms", ours.cold, baselineName, theirs.cold).Target = 1.1
	r.Add("resume + first command", "ms", ours.resume, baselineName, theirs.resume).Target = 1.1
	r.Add("pause, 32 MiB dirty", "ms", ours.pause, baselineName, theirs.pause)
	r.Add("that pause until durable", "ms", ours.durable, baselineName, theirs.durable).Target = 1.1
	r.Add("reading /usr/lib and /usr/bin", "ms", ours.readRun, baselineName, theirs.readRun)
	r.Add("a pause after that", "ms", ours.readPause, "the pause with 32 MiB dirty", ours.pause).Target = 1.5
	r.Add("its resume + first command", "ms", ours.readResume, baselineName, theirs.readResume).Target = 1.1
	return nil
}

func (b *basics) round(ctx context.Context, config string) error {
	var ignored []float64
	err := errors.Join(b.node.Stop(), os.RemoveAll(filepath.Join(b.node.Home(), "cache")))
	if err == nil {
		err = b.node.Start(ctx, config)
	}
	for _, c := range []struct {
		script                              string
		create, run, pause, durable, resume *[]float64
	}{
		{"true", &b.cold, &ignored, &ignored, &ignored, &b.resume},
		{dirty, &ignored, &ignored, &b.pause, &b.durable, &ignored},
		{readImage, &ignored, &b.readRun, &b.readPause, &ignored, &b.readResume},
	} {
		var sandbox api.Sandbox
		// timed adds the time of some steps to a series, unless one has failed.
		timed := func(series *[]float64, start time.Time, steps ...func() error) {
			for _, step := range steps {
				if err == nil {
					err = step()
				}
			}
			*series = append(*series, since(start))
		}
		run := func(script string) func() error {
			return func() error { return b.node.Do(ctx, sandbox, script+" && echo ok") }
		}
		timed(c.create, time.Now(), func() (err error) {
			sandbox, err = b.node.Create(ctx, api.NewSandbox{TemplateID: "base", Timeout: rig.Lifetime})
			return err
		}, run("true"))
		timed(c.run, time.Now(), run(c.script))
		time.Sleep(time.Second)
		paused := time.Now()
		timed(c.pause, paused, func() error { return b.node.Pause(ctx, sandbox.SandboxID) })
		timed(c.durable, paused, func() error { return b.node.AwaitDurable(ctx, sandbox.SandboxID) })
		time.Sleep(time.Second)
		timed(c.resume, time.Now(), func() error {
			_, err := b.node.Connect(ctx, sandbox.SandboxID, api.Connect{Timeout: rig.Lifetime})
			return err
		}, run("true"))
		timed(&ignored, time.Now(), func() error { return b.node.Delete(ctx, sandbox.SandboxID) })
	}
	return err
}
