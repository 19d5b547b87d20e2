package build

import (
	"context"
	"slices"
	"sync"

	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/template"
)

// job is one execution of a task, for all the builds that want it meanwhile.
type job struct {
	key    template.Key
	cancel context.CancelFunc // called when the last member leaves
	done   chan struct{}
	result repo.Digest
	err    error

	mu      sync.Mutex
	lines   journal // for those who join late
	members []*build
}

// share runs a task, or joins the job that is running it. It calls use with the
// result while that is safe from the collector.
func (s *Service) share(ctx context.Context, b *build, t task, use func(repo.Digest) error) error {
	j := s.join(b, t)
	defer s.leave(j, b)
	select {
	case <-j.done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if j.err != nil {
		return j.err
	}
	return use(j.result)
}

func (s *Service) join(b *build, t task) *job {
	key := template.KeyOf(t)
	s.jobsMu.Lock()
	defer s.jobsMu.Unlock()
	j := s.jobs[key]
	if j == nil {
		ctx, cancel := context.WithCancel(s.ctx)
		j = &job{key: key, cancel: cancel, done: make(chan struct{})}
		s.jobs[key] = j
		s.work.Go(func() { s.runJob(ctx, j, b.Template, t) })
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.members) > 0 {
		b.logger().info(api.PhaseBase, "Merged with build "+j.members[0].ID+", which is the same")
	}
	for _, entry := range j.lines.entries {
		b.logger()(entry.Level, entry.Step, entry.Message)
	}
	j.members = append(j.members, b)
	return j
}

func (s *Service) leave(j *job, b *build) {
	s.jobsMu.Lock()
	defer s.jobsMu.Unlock()
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.members = slices.DeleteFunc(j.members, func(other *build) bool { return other == b }); len(j.members) == 0 {
		j.cancel()
		s.closeJob(j)
	}
}

// closeJob admits no more members. It needs jobsMu.
func (s *Service) closeJob(j *job) {
	if s.jobs[j.key] == j {
		delete(s.jobs, j.key)
	}
}

func (s *Service) runJob(ctx context.Context, j *job, name string, t task) {
	w := s.opts.Repo.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	if !s.turns.TryAcquire(1) {
		j.log(levelInfo, api.PhaseBase, "Queued: this node is running as many builds as its build.concurrency allows")
		j.err = s.turns.Acquire(ctx, 1)
	}
	if j.err == nil {
		j.result, j.err = s.execute(ctx, w, name, t, j.log)
		s.turns.Release(1)
	}
	s.jobsMu.Lock()
	s.closeJob(j)
	s.jobsMu.Unlock()
	close(j.done)
	<-ctx.Done()
}

// log is a logger.
func (j *job) log(level, step, message string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if entry, kept := j.lines.add(level, step, message); kept {
		for _, b := range j.members {
			b.logger()(entry.Level, entry.Step, entry.Message)
		}
	}
}
