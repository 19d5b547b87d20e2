package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/server/api"
)

// The series.
const (
	create        = "create + first command"
	resumeLocal   = "resume (local) + first command"
	resumeDurable = "resume (durable) + first command"
	pause         = "pause, 32 MiB dirty"
	snapshot      = "snapshot until durable, 32 MiB dirty"
	fork          = "fork + first command"
	stored        = "stored by that pause"

	bareCreate = "bare restore + command"
	bareResume = "bare restore of it + command"
	bareRepeat = "the same, from pages that have run before"
	bareDump   = "bare full snapshot"
	bareFork   = "bare full snapshot, restore + command"
)

func forkWide(n int) string     { return fmt.Sprintf("fork %d ways + first commands", n) }
func bareForkWide(n int) string { return fmt.Sprintf("bare full snapshot, %d restores + commands", n) }

var lifetime = new(int64(3600))

// script runs steps until one fails, so that a round reads as a list.
type script struct {
	*bench
	ctx context.Context
	err error
}

func (s *script) do(step func() error) {
	if s.err == nil {
		s.err = step()
	}
}

func (s *script) timed(series string, step func() error) (ms float64) {
	s.do(func() (err error) {
		ms, err = s.measure(series, step)
		return err
	})
	return ms
}

// subject is a sandbox under measurement.
type subject struct {
	*script
	sandbox api.Sandbox
}

func (s *subject) run(command string) error {
	return succeeded(s.client.Run(s.ctx, s.sandbox, command))
}

func (s *subject) create() (err error) {
	s.sandbox, err = s.client.Create(s.ctx, api.NewSandbox{TemplateID: "base", Timeout: lifetime, CPUCount: &s.CPUs, MemoryMB: &s.MemoryMB})
	if err != nil {
		return err
	}
	return s.run(firstCommand)
}

func (s *subject) dirty() error  { return s.run(dirtyCommand) }
func (s *subject) pause() error  { return s.client.Pause(s.ctx, s.sandbox.SandboxID) }
func (s *subject) delete() error { return s.client.Delete(s.ctx, s.sandbox.SandboxID) }

func (s *subject) resume() error {
	if _, err := s.client.Connect(s.ctx, s.sandbox.SandboxID, api.Connect{Timeout: lifetime}); err != nil {
		return err
	}
	return s.run(firstCommand)
}

func (s *subject) snapshot() error {
	_, err := s.client.Snapshot(s.ctx, s.sandbox.SandboxID, api.NewSnapshot{})
	return err
}

func (s *subject) awaitDurable() error {
	for {
		info, err := s.client.Get(s.ctx, s.sandbox.SandboxID)
		if err != nil || info.Durability == api.Durable {
			return err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// fork times a fork until every child has answered, and deletes the children.
func (s *subject) fork(series string, count int) {
	var children []api.ForkResult
	s.timed(series, func() (err error) {
		if children, err = s.client.Fork(s.ctx, s.sandbox.SandboxID, api.Fork{Count: new(int64(count)), Timeout: lifetime}); err != nil {
			return err
		}
		var commands errgroup.Group
		for _, child := range children {
			commands.Go(func() error {
				if child.Error != nil {
					return child.Error
				}
				return succeeded(s.client.Run(s.ctx, *child.Sandbox, firstCommand))
			})
		}
		return commands.Wait()
	})
	for _, child := range children {
		s.do(func() error { return s.client.Delete(s.ctx, child.Sandbox.SandboxID) })
	}
}

// start readies a subject with 32 MiB dirty, untimed.
func (s *script) start() *subject {
	one := &subject{script: s}
	s.do(one.create)
	s.do(one.dirty)
	return one
}

// flattenGuests exports the guests that the node restores, for the bare VMM.
func (b *bench) flattenGuests(ctx context.Context, dir string) error {
	s := &script{bench: b, ctx: ctx}
	one := s.start()
	s.do(one.pause)
	s.do(one.awaitDurable)
	s.do(func() error {
		ref, err := b.repo.Resolve(ctx, "sandboxes/"+one.sandbox.SandboxID)
		if err != nil {
			return err
		}
		m, err := b.repo.Manifest(ctx, ref.Manifest)
		if err != nil {
			return err
		}
		var freshErr, pausedErr error
		b.fresh, freshErr = flatten(ctx, b.repo, m.Parent, filepath.Join(dir, "fresh"), "")
		b.paused, pausedErr = flatten(ctx, b.repo, ref.Manifest, filepath.Join(dir, "paused"), one.sandbox.EnvdAccessToken)
		return errors.Join(freshErr, pausedErr)
	})
	s.do(one.delete)
	return s.err
}

// round takes one sample of each series.
func (b *bench) round(ctx context.Context, wide bool) error {
	s := &script{bench: b, ctx: ctx}

	one := &subject{script: s}
	s.timed(create, one.create)
	s.do(one.dirty)
	s.timed(pause, one.pause)
	s.timed(resumeLocal, one.resume)
	s.do(one.delete)
	dump := s.bareFresh()

	one = s.start()
	s.stored(one)
	s.timed(resumeDurable, one.resume)
	s.do(one.delete)
	s.do(s.paused.cacheAnew)
	restore := s.barePaused(bareResume, 1)
	s.barePaused(bareRepeat, 1)

	one = s.start()
	s.timed(snapshot, one.snapshot)
	s.do(one.dirty)
	one.fork(fork, 1)
	b.samples[bareFork] = append(b.samples[bareFork], dump+restore)
	if wide {
		s.do(one.dirty)
		one.fork(forkWide(b.Forks), b.Forks)
	}
	s.do(one.delete)
	if wide {
		series := bareForkWide(b.Forks)
		b.samples[series] = append(b.samples[series], dump+s.barePaused("bare restores", b.Forks))
	}
	return s.err
}

// stored pauses a subject and notes how much the repository grows by it.
func (s *script) stored(one *subject) {
	s.do(func() error {
		before, beforeErr := s.repoBytes()
		s.do(one.pause)
		s.do(one.awaitDurable)
		after, afterErr := s.repoBytes()
		s.samples[stored] = append(s.samples[stored], float64(after-before)/(1<<20))
		return errors.Join(s.err, beforeErr, afterErr)
	})
}

// bareFresh measures the bare VMM on the template, and returns its full snapshot's time.
func (s *script) bareFresh() (dump float64) {
	s.do(func() error {
		vm, err := s.fresh.prepare(0)
		if err != nil {
			return err
		}
		defer vm.close()
		s.timed(bareCreate, func() error { return vm.start(s.ctx) })
		s.do(func() error { return vm.run(s.ctx, dirtyCommand) })
		dump = s.timed(bareDump, func() error { return vm.dump(s.ctx) })
		return s.err
	})
	return dump
}

// barePaused measures the bare VMM restoring the paused guest count times at once.
func (s *script) barePaused(series string, count int) (ms float64) {
	s.do(func() (err error) {
		vms := make([]*bareVM, count)
		for slot := range vms {
			if vms[slot], err = s.paused.prepare(slot); err != nil {
				return err
			}
			defer vms[slot].close()
		}
		ms, err = s.measure(series, func() error {
			var starts errgroup.Group
			for _, vm := range vms {
				starts.Go(func() error { return vm.start(s.ctx) })
			}
			return starts.Wait()
		})
		return err
	})
	return ms
}
