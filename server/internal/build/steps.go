package build

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"aenv/internal/wait"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
)

// labelRun tells one run of a step from another. The next step's key holds it,
// so a step that is run again outdates all that was built on it.
const labelRun = "run"

// A step's capture waits this long for room, and tries this often.
const (
	roomTimeout = 10 * time.Minute
	roomPause   = 2 * time.Second
)

// task is all that a build's result depends on.
type task struct {
	Disks repo.Digest // of the base
	plan
}

// execute returns the bare disk that a task results in, booted once. w keeps it
// from the collector. The error of a stage is an *api.BuildFailure.
func (s *Service) execute(ctx context.Context, w *repo.Writer, name string, t task, log logger) (repo.Digest, error) {
	if _, err := w.Hold(t.Disks); err != nil {
		return repo.Digest{}, failure(stage{Step: api.PhaseBase}, err)
	}
	c := &chain{Service: s, w: w, log: log, disk: t.Disks, run: t.Disks.String()}
	defer c.close()
	for _, st := range t.Stages {
		if err := c.advance(ctx, st, &t.Image); err != nil {
			return repo.Digest{}, failure(st, err)
		}
	}
	digest, err := c.finish(t)
	if err == nil {
		log.info(api.PhaseFinalize, "[finalize] Boot the template")
		_, err = s.opts.Catalog.Boot(ctx, name, digest, template.BootOptions{Again: c.forced, Log: log.output(api.PhaseFinalize)})
	}
	if err != nil {
		return repo.Digest{}, failure(stage{Step: api.PhaseFinalize}, err)
	}
	return digest, nil
}

// chain takes a disk through stages: from the cache for as long as that has
// them, and from then on in one builder.
type chain struct {
	*Service
	w   *repo.Writer
	log logger

	run     string // labelRun of the latest stage
	forced  bool
	builder *builder

	// disk is the result of the latest stage, once saving has ended.
	disk    repo.Digest
	saveErr error
	saved   chan struct{} // closed when the latest save has ended
	saving  sync.WaitGroup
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
	limit := c.opts.StepTimeout
	limited, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("it did not end in %s, which is this node's build.step_timeout", limit))
	defer cancel()
	if err := c.builder.do(limited, st.Work, c.log.output(st.Step)); err != nil {
		return err
	}
	if err := c.builder.Flush(limited); err != nil {
		return err
	}
	capture, err := whenRoom(ctx, func() (string, error) {
		return c.builder.Capture(machine.Capture{DiskOnly: true, Shared: true})
	}, c.log.of(st.Step))
	if err == nil {
		c.run = rand.Text()
		c.save(ctx, capture, key, c.run)
	}
	return err
}

// whenRoom repeats a capture while staging is full, which the commits of others mend.
func whenRoom(ctx context.Context, capture func() (string, error), say func(string)) (name string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	err := wait.Retry(ctx, roomPause, roomPause, func(try int) (err error) {
		if name, err = capture(); !errors.Is(err, fault.ErrBusy) {
			return wait.Final(err)
		} else if try == 1 {
			say("Waiting for room in the node's staging area")
		}
		return err
	})
	return name, err
}

// save commits a capture into the cache while the next step runs. Saves end in
// order, and the last one alone has to succeed.
func (c *chain) save(ctx context.Context, capture string, key template.Key, run string) {
	before, done := c.saved, make(chan struct{})
	c.saved = done
	c.saving.Go(func() {
		defer close(done)
		defer c.opts.Host.Drop(capture)
		if before != nil {
			<-before
		}
		if c.disk, c.saveErr = c.opts.Host.Commit(ctx, capture); c.saveErr == nil {
			c.saveErr = c.opts.Catalog.Remember(ctx, key, c.disk, map[string]string{labelRun: run})
		}
	})
}

// close waits for the saves, so that a build which failed can go on from its last good step.
func (c *chain) close() {
	if c.builder != nil {
		c.builder.Stop()
	}
	c.saving.Wait()
}

// finish puts the plan's image on the last disk.
func (c *chain) finish(t task) (repo.Digest, error) {
	c.close()
	m, err := c.w.Hold(c.disk)
	if err = cmp.Or(c.saveErr, err); err != nil {
		return repo.Digest{}, err
	}
	return c.w.Commit(&repo.Manifest{Parent: c.disk, Volumes: m.Volumes, Image: &t.Image})
}
