package build

import (
	"cmp"
	"context"
	"crypto/rand"

	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/template"
)

// labelRun tells one run of a step from another. The next step's key holds it,
// so a step that is run again outdates all that was built on it.
const labelRun = "run"

// A task is all that a build's result depends on, as JSON.
type task interface {
	// execute returns a bare disk, which e.w keeps. The error of a step is an *api.BuildFailure.
	execute(ctx context.Context, e *execution) (repo.Digest, error)
}

// execution is what a task works with.
type execution struct {
	*Service
	w      *repo.Writer
	name   string // of the template
	log    logger
	forced bool // nothing more comes from the cache

	builder *builder      // may be nil
	saved   chan struct{} // closed when the latest save has ended
}

// execute returns the bare disk that a task results in, booted once. w keeps it from the collector.
func (s *Service) execute(ctx context.Context, w *repo.Writer, name string, t task, log logger) (repo.Digest, error) {
	e := &execution{Service: s, w: w, name: name, log: log}
	digest, err := t.execute(ctx, e)
	if e.stopBuilder(); err != nil {
		return repo.Digest{}, err
	}
	log.info(api.PhaseFinalize, "[finalize] Boot the template")
	_, err = s.opts.Catalog.Boot(ctx, name, digest, template.BootOptions{Again: e.forced, Log: log.output(api.PhaseFinalize)})
	return digest, err
}

// save commits a capture while the next step runs, and has keep put it into the cache. Saves end in order.
func (e *execution) save(ctx context.Context, capture string, keep func(repo.Digest, error)) {
	before, done := e.saved, make(chan struct{})
	e.saved = done
	go func() {
		defer close(done)
		defer e.opts.Host.Drop(capture)
		if before != nil {
			<-before
		}
		keep(e.opts.Host.Commit(ctx, capture))
	}()
}

// stopBuilder waits for the saves, so that a build which failed can go on from its last good step.
func (e *execution) stopBuilder() {
	if e.builder != nil {
		e.builder.Stop()
	}
	if e.builder = nil; e.saved != nil {
		<-e.saved
	}
}

// stepsTask is E2B's kind of build.
type stepsTask struct {
	Disks repo.Digest // of the base
	plan
}

func (s *Service) prepareSteps(ctx context.Context, w *repo.Writer, b *build, recipe api.Recipe) (t stepsTask, _ error) {
	var disks *repo.Manifest
	from, err := s.findBase(ctx, recipe, b.logger())
	if err == nil {
		disks, err = disksOf(w, from, b.MinFreeBytes, b.logger())
	}
	if err == nil {
		t.Disks, err = w.Commit(disks)
	}
	if err != nil {
		return t, failure(stage{Step: api.PhaseBase}, err)
	}
	t.plan, err = newPlan(recipe, disks.Image, from.fromImage, b.Spec)
	return t, err
}

func (t stepsTask) execute(ctx context.Context, e *execution) (repo.Digest, error) {
	if _, err := e.w.Hold(t.Disks); err != nil {
		return repo.Digest{}, failure(stage{Step: api.PhaseBase}, err)
	}
	c := &chain{execution: e, disk: t.Disks, run: t.Disks.String()}
	for _, st := range t.Stages {
		if err := c.advance(ctx, st, &t.Image); err != nil {
			return repo.Digest{}, failure(st, err)
		}
	}
	e.stopBuilder()
	m, err := e.w.Hold(c.disk)
	if err = cmp.Or(c.saveErr, err); err != nil {
		return repo.Digest{}, err
	}
	return e.w.Commit(&repo.Manifest{Parent: c.disk, Volumes: m.Volumes, Image: &t.Image})
}

// chain takes a disk through stages: from the cache for as long as that has
// them, and from then on in one builder.
type chain struct {
	*execution
	run string // labelRun of the latest stage
	// disk is the result of the latest stage, once saving has ended. The last save alone has to succeed.
	disk    repo.Digest
	saveErr error
}

func (c *chain) advance(ctx context.Context, st stage, image *repo.Image) error {
	c.forced = c.forced || st.Force
	if st.Work == nil {
		if st.Title != "" {
			c.log.info(st.Step, st.Title)
		}
		return nil
	}
	key := template.KeyOf("step", c.run, st.Work)
	if c.builder == nil && !c.forced {
		ref, found, err := c.opts.Catalog.Recall(ctx, key)
		if err != nil {
			return err
		} else if found {
			c.log.info(st.Step, "CACHED "+st.Title)
			c.disk, c.run = ref.Manifest, ref.Labels[labelRun]
			return nil
		}
	}
	c.log.info(st.Step, st.Title)
	if c.builder == nil {
		var err error
		if c.builder, err = c.startBuilder(ctx, c.disk, image); err != nil {
			return err
		}
	}
	capture, err := c.builder.advance(ctx, func(ctx context.Context) error { return c.builder.do(ctx, st.Work, c.log.output(st.Step)) }, c.log.of(st.Step))
	if err != nil {
		return err
	}
	c.run = rand.Text()
	labels := map[string]string{labelRun: c.run}
	c.save(ctx, capture, func(disk repo.Digest, err error) {
		if c.disk, c.saveErr = disk, err; err == nil {
			c.saveErr = c.opts.Catalog.Remember(ctx, key, disk, labels)
		}
	})
	return nil
}
