package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sync/errgroup"
)

// flattenGuests exports the guests that the node restores, for the bare VMM.
func (s *script) flattenGuests() {
	one := s.subject().dirtied()
	s.do(one.pause)
	s.do(one.awaitDurable)
	s.do(func() error {
		ref, err := s.repo.Resolve(s.ctx, "sandboxes/"+one.sandbox.SandboxID)
		if err != nil {
			return err
		}
		m, err := s.repo.Manifest(s.ctx, ref.Manifest)
		if err != nil {
			return err
		}
		var freshErr, pausedErr error
		s.fresh, freshErr = flatten(s.ctx, s.repo, m.Parent, filepath.Join(s.rig.Dir, "fresh"), "")
		s.paused, pausedErr = flatten(s.ctx, s.repo, ref.Manifest, filepath.Join(s.rig.Dir, "paused"), one.sandbox.EnvdAccessToken)
		return errors.Join(freshErr, pausedErr)
	})
	s.do(one.delete)
}

func (s *script) basic() {
	s.rounds(s.Rounds, func(n int) { s.round(n%5 == 0 && s.Forks > 1) })
}

// round takes one sample of each basic series.
func (s *script) round(wide bool) {
	one := s.subject()
	one.started(create, one.create)
	s.do(one.dirty)
	paused := s.timed(pause, one.pause)
	one.breakDown(pause, paused, paused)
	s.add(hostCode, one.started(resumeLocal, one.resume))
	s.do(one.delete)
	dump := s.bareFresh(bareDump, (*bareVM).dump)
	s.bareFresh(bareCopy, (*bareVM).capture)

	one = s.subject().dirtied()
	s.do(func() error {
		mib, err := s.rig.Stored(func() error { return errors.Join(one.pause(), one.awaitDurable()) })
		s.add(stored, mib)
		return err
	})
	one.started(resumeDurable, one.resume)
	s.do(one.delete)
	s.do(s.paused.cacheAnew)
	restore := s.barePaused(bareResume, 1)
	s.barePaused(bareRepeat, 1)

	one = s.subject().dirtied()
	snapped := s.timed(snapshot, one.snapshot)
	one.breakDown(snapshot, snapped, snapped)
	s.add(snapshotStall, one.stall())
	s.add(pauseAndImport, paused+1.2*s.importRandom())
	s.do(one.dirty)
	one.fork(fork, 1)
	s.add(bareFork, dump+restore)
	s.do(one.delete)
	if wide {
		one = s.subject().dirtied()
		one.fork(forkWide(s.Forks), s.Forks)
		s.add(forkStall(s.Forks), one.stall())
		s.do(one.delete)
		s.add(bareForkWide(s.Forks), dump+s.barePaused("bare restores", s.Forks))
	}
}

// importRandom times aenv-repo on as many new bytes as a guest makes dirty.
func (s *script) importRandom() float64 {
	path, data := filepath.Join(s.rig.Dir, "random"), make([]byte, dirtyMiB<<20)
	rand.Read(data)
	s.do(func() error { return os.WriteFile(path, data, 0o600) })
	defer os.Remove(path)
	return s.timed("import", func() error {
		if out, err := exec.CommandContext(s.ctx, s.Importer, "--repo", s.rig.Repo, "import", path, "random").CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	})
}

// bareFresh measures the bare VMM on the template, and returns the time that it takes to save it.
func (s *script) bareFresh(series string, save func(*bareVM, context.Context) error) (ms float64) {
	s.do(func() error {
		vm, err := s.fresh.prepare(0)
		if err != nil {
			return err
		}
		defer vm.close()
		s.timed(bareCreate, func() error { return vm.start(s.ctx) })
		s.do(func() error { return vm.run(s.ctx, dirtyCommand) })
		ms = s.timed(series, func() error { return save(vm, s.ctx) })
		return s.err
	})
	return ms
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
		ms = s.timed(series, func() error {
			var starts errgroup.Group
			for _, vm := range vms {
				starts.Go(func() error { return vm.start(s.ctx) })
			}
			return starts.Wait()
		})
		return s.err
	})
	return ms
}
