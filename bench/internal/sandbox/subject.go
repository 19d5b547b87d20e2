package sandbox

import (
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/bench/internal/rig"
	"aenv/server/api"
)

// subject is a sandbox under measurement.
type subject struct {
	*script
	memoryMB int64
	sandbox  api.Sandbox
	// call is how long the client waited for its latest create or connect alone.
	call float64
}

func (s *script) subject() *subject { return &subject{script: s, memoryMB: s.MemoryMB} }

// dirtied gives the subject 32 MiB of dirty memory, untimed.
func (s *subject) dirtied() *subject {
	s.do(s.create)
	s.do(s.dirty)
	return s
}

func (s *subject) run(command string) error { return s.rig.Do(s.ctx, s.sandbox, command) }

func (s *subject) create() (err error) {
	start := time.Now()
	s.sandbox, err = s.rig.Create(s.ctx, api.NewSandbox{TemplateID: "base", Timeout: rig.Lifetime, CPUCount: &s.CPUs, MemoryMB: &s.memoryMB})
	if s.call = since(start); err != nil {
		return err
	}
	return s.command()
}

func (s *subject) resume() error {
	start := time.Now()
	_, err := s.rig.Connect(s.ctx, s.sandbox.SandboxID, api.Connect{Timeout: rig.Lifetime})
	if s.call = since(start); err != nil {
		return err
	}
	return s.command()
}

func (s *subject) command() error      { return s.run(firstCommand) }
func (s *subject) dirty() error        { return s.run(dirtyCommand) }
func (s *subject) pause() error        { return s.rig.Pause(s.ctx, s.sandbox.SandboxID) }
func (s *subject) delete() error       { return s.rig.Delete(s.ctx, s.sandbox.SandboxID) }
func (s *subject) awaitDurable() error { return s.rig.AwaitDurable(s.ctx, s.sandbox.SandboxID) }

func (s *subject) snapshot() error {
	_, err := s.rig.Snapshot(s.ctx, s.sandbox.SandboxID, api.NewSnapshot{})
	return err
}

// fork times a fork until every child has answered, and deletes the children.
func (s *subject) fork(series string, count int) {
	var children []api.ForkResult
	s.timed(series, func() (err error) {
		if children, err = s.rig.Fork(s.ctx, s.sandbox.SandboxID, api.Fork{Count: new(int64(count)), Timeout: rig.Lifetime}); err != nil {
			return err
		}
		var commands errgroup.Group
		for _, child := range children {
			commands.Go(func() error {
				if child.Error != nil {
					return child.Error
				}
				return s.rig.Do(s.ctx, *child.Sandbox, firstCommand)
			})
		}
		return commands.Wait()
	})
	for _, child := range children {
		s.do(func() error { return s.rig.Delete(s.ctx, child.Sandbox.SandboxID) })
	}
}

// The steps that the client adds to the node's.
const (
	restStep    = "rest"
	commandStep = "command"
)

// breakDown notes the steps of the call that has just been timed, and what they
// leave of it. It returns the time of all but the given steps.
func (s *subject) breakDown(series string, call, total float64, but ...string) float64 {
	steps, rest := s.rig.Steps(), call
	for _, step := range steps {
		rest -= step.MS
	}
	if steps = append(steps, rig.Step{Name: restStep, MS: rest}); total > call {
		steps = append(steps, rig.Step{Name: commandStep, MS: total - call})
	}
	s.steps[series] = nil
	for _, step := range steps {
		s.steps[series] = append(s.steps[series], step.Name)
		s.add(series+": "+step.Name, step.MS)
		if slices.Contains(but, step.Name) {
			total -= step.MS
		}
	}
	return total
}

// started times a create or a resume with its first command, and returns the part
// of it that is neither the VMM's nor the guest's.
func (s *subject) started(series string, start func() error) (ours float64) {
	total := s.timed(series, start)
	return s.breakDown(series, s.call, total, "vmm", "guest", commandStep)
}

// stall returns how long the guest stood still in the call that has just been timed.
func (s *subject) stall() (ms float64) {
	for _, step := range s.rig.Steps() {
		if slices.Contains([]string{"freeze", "copy", "seal", "thaw"}, step.Name) {
			ms += step.MS
		}
	}
	return ms
}
