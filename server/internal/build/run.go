package build

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/template"
)

// Start runs a build in the background. A repeat of the same call does nothing.
func (s *Service) Start(name, id string, recipe api.Recipe) error {
	s.mu.Lock()
	b, err := s.find(name, id)
	if err == nil && s.ctx.Err() != nil {
		err = fault.New(fault.ErrBusy, "the node is stopping")
	}
	if err == nil {
		s.work.Add(1)
		defer s.work.Done()
	}
	s.mu.Unlock()
	if err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if key := template.KeyOf(recipe); b.recipe == key {
		return nil
	} else if b.Status != api.BuildWaiting || b.removed {
		return invalid("build %s takes no recipe any more: its status is %s", id, b.Status)
	} else if err := checkRecipe(recipe); err != nil {
		return errors.Join(err, b.finish(&api.BuildFailure{Message: err.Error()}))
	}
	if b.logFile, err = os.OpenFile(b.logPath, os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
		err = b.setStatus(api.BuildBuilding)
	}
	if err != nil {
		return errors.Join(err, b.finish(&api.BuildFailure{Message: err.Error()}))
	}
	var ctx context.Context
	ctx, b.cancel = context.WithCancelCause(s.ctx)
	b.recipe = template.KeyOf(recipe)
	s.work.Go(func() { s.conclude(ctx, b, s.run(ctx, b, recipe)) })
	return nil
}

func (s *Service) run(ctx context.Context, b *build, recipe api.Recipe) error {
	w := s.opts.Repo.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	var t task
	var err error
	if recipe.FromDockerfile != nil {
		t, err = s.prepareFile(ctx, w, b, recipe)
	} else {
		t, err = s.prepareSteps(ctx, w, b, recipe)
	}
	if err != nil {
		return err
	}
	return s.share(ctx, b, t, func(manifest repo.Digest) error { return s.release(ctx, b, recipe, manifest) })
}

// release names a result. Of two builds for one tag, the one that was asked for
// later gets it, whichever ends first.
func (s *Service) release(ctx context.Context, b *build, recipe api.Recipe, manifest repo.Digest) error {
	r := template.Release{Template: b.Template, BuildID: b.ID, Began: b.Created, Manifest: manifest, Size: b.Size, Image: recipe.FromImage, KeepOtherImages: recipe.KeepOtherImages}
	return s.opts.Catalog.Release(context.WithoutCancel(ctx), r, func() ([]string, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		tags, builds := slices.Clone(b.Tags), s.builds[b.Template]
		for _, later := range builds[slices.Index(builds, b)+1:] {
			tags = slices.DeleteFunc(tags, func(tag string) bool {
				taken := later.released && slices.Contains(later.Tags, tag)
				if taken {
					b.logger().info(api.PhaseFinalize, fmt.Sprintf("The tag %s stays with the later build %s", tag, later.ID))
				}
				return taken
			})
		}
		b.released = true
		return tags, nil
	})
}

// conclude records how a build ended.
func (s *Service) conclude(ctx context.Context, b *build, err error) {
	var reason *api.BuildFailure
	if err != nil && ctx.Err() != nil {
		reason = &api.BuildFailure{Message: context.Cause(ctx).Error()}
	} else if err != nil && !errors.As(err, &reason) {
		reason = failure(stage{Step: api.PhaseFinalize}, err)
	}
	s.mu.Lock()
	b.released = reason == nil
	s.mu.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.cancel(nil)
	took := time.Since(b.Updated).Round(100 * time.Millisecond)
	if reason == nil {
		b.log(levelInfo, api.PhaseFinalize, fmt.Sprintf("Built %s in %s", b.Template, took))
	}
	if err := b.finish(reason); err != nil {
		s.opts.Host.Log.Error("cannot record the end of a build", "build", b.ID, "error", err)
	}
	s.opts.Host.Log.Info("a build has ended", "template", b.Template, "build", b.ID, "status", b.Status, "took", took)
}
