package build

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"

	"aenv/internal/buildstep"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/dockerfile"
	"aenv/server/internal/template"
)

const (
	// A builder's own root has the cache mounts of its template, and a step's temporary files.
	ownDiskBytes = 256 << 30
	stageVolume  = "stage"
)

// stages does the steps of a Dockerfile. A builder has one stage and some inputs as its drives, so
// it serves for as long as the steps keep to those.
type stages struct {
	*execution
	*fileTask
	results []result
	caches  repo.Digest // the builders' root; zero until one is needed
	// The builder's drives.
	stage  dockerfile.Tree
	inputs []dockerfile.Tree
}

// result is a step's. Its disk and its error are set once its save has ended.
type result struct {
	run  string
	disk repo.Digest
	err  error
}

func (t *fileTask) execute(ctx context.Context, e *execution) (repo.Digest, error) {
	for _, base := range t.Bases {
		if _, err := e.w.Hold(base.Parent); err != nil {
			return repo.Digest{}, failure(stage{Step: api.PhaseBase}, err)
		}
	}
	e.forced = t.Force
	s := &stages{execution: e, fileTask: t, results: make([]result, len(t.Steps))}
	for i, step := range t.Steps {
		if err := s.advance(ctx, i); err != nil && step.Line == 0 {
			return repo.Digest{}, err
		} else if err != nil {
			return repo.Digest{}, failureAt(t.File, step.Line, err)
		}
	}
	e.stopBuilder()
	root, err := s.volume(ctx, t.Result, repo.RootVolume)
	if err != nil {
		return repo.Digest{}, err
	}
	base := t.Bases[t.Base]
	drives := slices.DeleteFunc(slices.Clone(base.Volumes), func(v repo.Volume) bool { return v.Name == repo.RootVolume })
	return e.w.Commit(&repo.Manifest{Parent: base.Parent, Volumes: append([]repo.Volume{root}, drives...), Image: &t.Image})
}

// identify returns what changes whenever the content of a tree does.
func (s *stages) identify(tree dockerfile.Tree) any {
	switch {
	case tree.Step > 0:
		return s.results[tree.Step-1].run
	case tree.Context != "":
		return s.Context[tree.Context]
	}
	root, _ := s.Bases[tree.Name].Volume(repo.RootVolume)
	return root
}

func (s *stages) advance(ctx context.Context, index int) error {
	step, label := s.Steps[index], api.PhaseFinalize
	if step.Line > 0 {
		label = strconv.Itoa(step.Line)
	}
	causes := []any{"instruction", step.Step, s.identify(step.Base)}
	for _, input := range step.Inputs {
		causes = append(causes, s.identify(input))
	}
	if slices.ContainsFunc(step.Downloads(), func(d buildstep.Download) bool { return d.Checksum == "" }) {
		sum, err := s.download(ctx, index)
		if causes = append(causes, sum); err != nil {
			return err
		}
	}
	key, done := template.KeyOf(causes...), &s.results[index]
	if !s.forced {
		if ref, found, err := s.opts.Catalog.Recall(ctx, key); found {
			s.log.info(label, "CACHED "+brief(step.Title))
			if *done = (result{run: ref.Labels[labelRun], disk: ref.Manifest}); len(step.Downloads()) > 0 {
				s.stopBuilder() // which holds files that the step would have removed
			}
			return nil
		} else if err != nil {
			return err
		}
	}
	s.log.info(label, brief(step.Title))
	request, err := s.prepare(ctx, index)
	if err != nil {
		return err
	}
	capture, err := s.builder.advance(ctx, func(ctx context.Context) error { return s.builder.ask(ctx, request, s.log.output(label)) }, s.log.of(label))
	if err != nil {
		return err
	}
	s.stage, done.run = dockerfile.Tree{Step: index + 1}, rand.Text()
	s.save(ctx, capture, func(all repo.Digest, err error) {
		if done.err = err; err == nil {
			done.disk, done.err = s.keep(ctx, all, stageVolume, key, map[string]string{labelRun: done.run})
		}
		if err == nil && step.Run != nil && slices.ContainsFunc(step.Run.Mounts, func(m buildstep.Mount) bool { return m.Kind == buildstep.Cache }) {
			caches, _ := s.keep(ctx, all, repo.RootVolume, s.cachesKey(), nil) // a cache may lose what it is given
			s.caches = cmp.Or(caches, s.caches)
		}
	})
	return nil
}

func (s *stages) cachesKey() template.Key { return template.KeyOf("cache mounts", s.name) }

// keep puts one of a builder's disks into the cache.
func (s *stages) keep(ctx context.Context, all repo.Digest, name string, key template.Key, labels map[string]string) (repo.Digest, error) {
	m, err := s.w.Hold(all)
	if err != nil {
		return repo.Digest{}, err
	}
	volume, _ := m.Volume(name)
	volume.Name = repo.RootVolume
	disk, err := s.w.Commit(&repo.Manifest{Volumes: []repo.Volume{volume}})
	if err != nil {
		return repo.Digest{}, err
	}
	return disk, s.opts.Catalog.Remember(ctx, key, disk, labels)
}

// download has the builder fetch a step's URLs, under the rules of any guest, and returns the sum of their contents.
func (s *stages) download(ctx context.Context, index int) (sum string, _ error) {
	request, err := s.prepare(ctx, index)
	if request.FetchOnly = true; err == nil {
		err = s.builder.limited(ctx, func(ctx context.Context) error { return s.builder.ask(ctx, request, func(line string) { sum = line }) })
	}
	return sum, err
}

// prepare sees to a builder that can do a step, and returns what to ask of it.
func (s *stages) prepare(ctx context.Context, index int) (request buildstep.Request, _ error) {
	step := s.Steps[index]
	lacks := func(tree dockerfile.Tree) bool { return !slices.Contains(s.inputs, tree.Disk()) }
	if s.builder == nil || s.stage != step.Base || slices.ContainsFunc(step.Inputs, lacks) {
		if err := s.boot(ctx, index); err != nil {
			return request, err
		}
	}
	request = buildstep.Request{Step: step.Step, Proxy: s.Proxy}
	for _, input := range step.Inputs {
		request.Inputs = append(request.Inputs, fmt.Sprintf("/mnt/input%d/%s", slices.Index(s.inputs, input.Disk()), s.Context[input.Context]))
	}
	if step.Run != nil {
		request.Secrets = s.Secrets
	} else if len(step.Downloads()) > 0 {
		request.Roots, _ = os.ReadFile(cmp.Or(os.Getenv("SSL_CERT_FILE"), "/etc/ssl/certs/ca-certificates.crt")) // or else the guest says that it trusts nobody
	}
	return request, nil
}

// boot starts a builder for a step, with as many inputs of the stage's later steps as it has room for.
func (s *stages) boot(ctx context.Context, index int) error {
	s.stopBuilder()
	s.stage, s.inputs = s.Steps[index].Base, dockerfile.Disks(s.Steps[index].Inputs)
	for next := index + 1; next < len(s.Steps) && s.Steps[next].Base.Step == next; next++ {
		for _, disk := range dockerfile.Disks(s.Steps[next].Inputs) {
			if len(s.inputs) < dockerfile.MaxInputs && disk.Step <= index && !slices.Contains(s.inputs, disk) {
				s.inputs = append(s.inputs, disk)
			}
		}
	}
	own, err := s.ownDisk(ctx)
	if err != nil {
		return err
	}
	m := &repo.Manifest{Volumes: []repo.Volume{own}, Image: &repo.Image{CPUs: s.Image.CPUs, MemoryMiB: s.Image.MemoryMiB}}
	for _, base := range s.Bases {
		m.Image.Grown = m.Image.Grown || base.Image != nil && base.Image.Grown
	}
	for i, tree := range append([]dockerfile.Tree{s.stage}, s.inputs...) {
		drive := repo.Drive{Volume: stageVolume, Path: buildstep.Root}
		if i > 0 {
			drive = repo.Drive{Volume: fmt.Sprint("input", i-1), Path: fmt.Sprint("/mnt/input", i-1), ReadOnly: true}
		}
		volume, err := s.volume(ctx, tree, drive.Volume)
		if err != nil {
			return err
		}
		m.Volumes, m.Image.Drives = append(m.Volumes, volume), append(m.Image.Drives, drive)
	}
	disks, err := s.w.Commit(m)
	if err == nil {
		s.builder, err = s.startBuilder(ctx, disks, m.Image)
	}
	return err
}

func (s *stages) ownDisk(ctx context.Context) (_ repo.Volume, err error) {
	if s.caches.IsZero() && !s.forced {
		var ref repo.Ref
		ref, _, err = s.opts.Catalog.Recall(ctx, s.cachesKey())
		s.caches = ref.Manifest
	}
	if s.caches.IsZero() && err == nil {
		s.caches, err = s.emptyDisk(ctx, ownDiskBytes)
	}
	return s.rootOf(s.caches, repo.RootVolume, err)
}

// volume returns the disk of a tree under a name. No save may be in progress.
func (s *stages) volume(ctx context.Context, tree dockerfile.Tree, name string) (repo.Volume, error) {
	switch {
	case tree.Step > 0:
		return s.rootOf(s.results[tree.Step-1].disk, name, s.results[tree.Step-1].err)
	case tree.Context != "":
		hashes := slices.Compact(slices.Sorted(maps.Values(s.Context)))
		disk, err := s.opts.Catalog.Disk(ctx, template.KeyOf("context", hashes), 0, func() (io.ReadCloser, int64, error) { return s.Uploads.join(hashes) })
		return s.rootOf(disk, name, err)
	}
	root, _ := s.Bases[tree.Name].Volume(repo.RootVolume)
	root.Name = name
	return root, nil
}

// rootOf passes on an error that came in place of the manifest.
func (s *stages) rootOf(manifest repo.Digest, name string, err error) (repo.Volume, error) {
	var m *repo.Manifest
	if err == nil {
		m, err = s.w.Hold(manifest)
	}
	if err != nil {
		return repo.Volume{}, err
	}
	root, _ := m.Volume(repo.RootVolume)
	root.Name = name
	return root, nil
}
