package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"

	"aenv/internal/buildstep"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/dockerfile"
	"aenv/server/internal/template"
)

// ContextPaths says what a build of a Dockerfile will read of its context. If the file is at fault, the build has failed.
func (s *Service) ContextPaths(ctx context.Context, name, id string, recipe api.Recipe) ([]string, error) {
	s.mu.Lock()
	b, err := s.find(name, id)
	s.mu.Unlock()
	if err != nil {
		return nil, err
	} else if recipe.FromDockerfile == nil {
		return nil, invalid("fromDockerfile is required")
	}
	var graph *dockerfile.Graph
	if err = checkRecipe(recipe); err == nil {
		graph, _, err = s.convert(ctx, b.Spec, recipe)
	}
	if err == nil {
		_, paths := graph.Trees()
		return paths, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.Status == api.BuildWaiting && !b.removed && ctx.Err() == nil {
		return nil, errors.Join(invalid("%s", err), b.finish(&api.BuildFailure{Message: err.Error()}))
	}
	return nil, invalid("%s", err)
}

func (s *Service) convert(ctx context.Context, spec Spec, recipe api.Recipe) (*dockerfile.Graph, *bases, error) {
	file := recipe.FromDockerfile
	found := &bases{Service: s, spec: spec, recipe: recipe, templates: map[string]repo.Digest{}, images: map[string]template.Pinned{}}
	graph, err := dockerfile.Convert(ctx, *file, found.resolve)
	if failed, ok := errors.AsType[*dockerfile.Error](err); ok {
		return nil, nil, failureAt(file.Name, failed.Line, err)
	} else if len(graph.Steps) > maxSteps {
		return nil, nil, failureAt(file.Name, 0, fmt.Errorf("there are %d steps, and the limit is %d", len(graph.Steps), maxSteps))
	}
	return graph, found, nil
}

func failureAt(file string, line int, err error) *api.BuildFailure {
	if file = cmp.Or(file, "Dockerfile"); line == 0 {
		return &api.BuildFailure{Message: fmt.Sprintf("%s: %v", file, err)}
	}
	return &api.BuildFailure{Step: strconv.Itoa(line), Message: fmt.Sprintf("%s:%d: %v", file, line, err)}
}

// fileTask is a build of a Dockerfile.
type fileTask struct {
	*dockerfile.Graph
	File    string
	Bases   map[string]*repo.Manifest // by name; "" is the empty disk
	Context map[string]string
	Secrets map[string][]byte
	Force   bool
}

func (s *Service) prepareFile(ctx context.Context, w *repo.Writer, b *build, recipe api.Recipe) (*fileTask, error) {
	graph, found, err := s.convert(ctx, b.Spec, recipe)
	if err != nil {
		return nil, err
	}
	file, log := recipe.FromDockerfile, b.logger()
	t := &fileTask{Graph: graph, File: file.Name, Bases: map[string]*repo.Manifest{}, Context: map[string]string{}, Secrets: file.Secrets, Force: recipe.Force}
	for _, note := range graph.Notes {
		log(levelWarn, api.PhaseBase, note)
	}
	names, paths := graph.Trees()
	for _, path := range paths {
		if t.Context[path] = file.Context[path]; !hashPattern.MatchString(file.Context[path]) {
			return nil, failureAt(file.Name, 0, fmt.Errorf("contextFiles has no hash for %.200q; a base may have changed since the paths were asked for", path))
		}
	}
	for _, reference := range names {
		if t.Bases[reference], err = found.fetch(ctx, w, reference, log); err != nil {
			return nil, failureAt(file.Name, graph.Lines[reference], err)
		}
	}
	if _, isTemplate := found.templates[graph.Base]; !isTemplate && !recipe.NoAccount { // last, so that a Dockerfile finds the name and the ID free
		t.finishWith("Add the account "+defaultUser, buildstep.Step{Sudoer: defaultUser})
	}
	if b.MinFreeBytes > 0 {
		t.finishWith("Check the free space", buildstep.Step{FreeBytes: b.MinFreeBytes})
	}
	t.Image.Grown = cmp.Or(t.Bases[graph.Base].Image, new(repo.Image)).Grown
	return t, complete(&t.Image, recipe, b.Spec, graph.SetsCommand, graph.SetsHealth)
}

func (t *fileTask) finishWith(title string, step buildstep.Step) {
	t.Steps = append(t.Steps, dockerfile.Step{Step: step, Title: "[finalize] " + title, Base: t.Result})
	t.Result = dockerfile.Tree{Step: len(t.Steps)}
}

func (s *Service) emptyDisk(ctx context.Context, diskBytes int64) (repo.Digest, error) {
	return s.opts.Catalog.Disk(ctx, template.KeyOf("empty", diskBytes), diskBytes, func() (io.ReadCloser, int64, error) { return s.Uploads.join(nil) })
}
