package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/errgroup"

	"aenv/blockdev/blockd"
	"aenv/server/api"
	"aenv/server/internal/machine"
)

// Open takes over what an earlier process left: it adopts running sandboxes,
// resumes those that Close parked, and removes whatever nothing refers to.
func Open(ctx context.Context, opts Options) (*Manager, error) {
	m := &Manager{opts: opts, records: recordDir(opts.Dir), sandboxes: map[string]*sandbox{}, holds: holds{counts: map[string]int{}}}
	var err error
	if m.ended, err = lru.New[string, *history](min(keptHistories, opts.KeptEndings)); err != nil {
		return nil, err
	}
	if m.endings, err = openEndings(opts.EndingsDir, opts.KeptEndings); err != nil {
		return nil, err
	}
	m.templates, _ = lru.New[string, bool](keptTemplates) // fails only for a size below 1
	records, err := m.records.load(opts.Log)
	if err == nil {
		err = m.stillOwned(ctx, records)
	}
	if err != nil {
		return nil, err
	}
	status, err := opts.Host.Blocks.Status(ctx)
	if err != nil {
		return nil, err
	}
	var runs, captures []string
	consoles := map[string][]string{} // which go with the runs that are lost
	for i, r := range records {
		switch {
		case m.endings.has(r.ID): // the node was killed while it removed the sandbox
			records[i] = r.tombstone()
		case r.State == Running:
			if consoles[r.ID] = opts.Host.Console(r.runName()); slices.Contains(status.Runs, r.runName()) {
				runs = append(runs, r.runName())
			}
		case r.Capture != "":
			captures = append(captures, r.Capture)
		}
		for _, c := range records[i].Checkpoints {
			captures = append(captures, c.Capture)
		}
	}
	if err := opts.Host.Sweep(ctx, runs, captures); err != nil {
		return nil, fmt.Errorf("clear what the last run of the node left: %w", err)
	}
	m.ctx, m.cancel = context.WithCancel(context.WithoutCancel(ctx))
	all := make([]*sandbox, len(records))
	for i, r := range records {
		all[i] = m.newSandbox(r)
		m.sandboxes[r.ID] = all[i]
	}
	m.each(all, func(s *sandbox, v view) { m.recover(s, v, status, consoles[v.ID]) })
	return m, nil
}

// each calls do for many sandboxes, a few at a time, holding the turn of each.
func (m *Manager) each(all []*sandbox, do func(*sandbox, view)) {
	var group errgroup.Group
	group.SetLimit(2 * runtime.GOMAXPROCS(0))
	for _, s := range all {
		group.Go(func() error {
			s.turn <- struct{}{}
			defer func() { <-s.turn }()
			do(s, *s.now.Load())
			return nil
		})
	}
	_ = group.Wait()
}

func (m *Manager) recover(s *sandbox, v view, status blockd.Status, console []string) {
	lose := func(reason, message string) {
		if v.Saved != nil {
			m.fallBack(s, v)
		} else {
			m.end(s, api.Ending{Reason: reason, Message: message, Infrastructure: true, Console: console})
		}
	}
	m.recoverCheckpoints(s, v.Record)
	var err error
	switch {
	case v.State == deleted:
		m.forget(s)
		s.cancel()
		m.unnameLater(s)
	case v.State == Running && !slices.Contains(status.Runs, v.runName()):
		lose(api.NodeLost, "the node went down together with its block server, which held the memory and disks")
	case v.State == Running:
		if v.machine, err = m.opts.Host.Adopt(s.ctx, v.runName(), v.Model, v.network()); err == nil {
			m.show(s, v)
			m.watch(s, v.machine)
			if v.Saved != nil {
				if err := v.machine.Tether(); err != nil && !errors.Is(err, machine.ErrFenced) {
					m.end(s, api.Ending{Reason: api.VMMDied, Message: "its VMM could not be taken over: " + err.Error(), Infrastructure: true})
				}
			}
		} else if errors.Is(err, fs.ErrNotExist) {
			lose(api.VMMDied, "its VMM ended while the node was down")
		} else {
			cause, _, _ := strings.Cut(err.Error(), consoleMark)
			lose(api.VMMDied, "its VMM could not be taken over: "+cause)
		}
	case v.Durable() || slices.Contains(status.Captures, v.Capture):
		m.recoverPaused(s, v, false)
	case v.StartedAt.Before(hostBoot()):
		lose(api.NodeLost, "its capture had not reached the disk whole when the host went down")
	default:
		lose(api.StorageFailure, captureDamaged)
	}
}

// recoverCheckpoints goes on with their commits, and with the removal of deleted ones' names.
func (m *Manager) recoverCheckpoints(s *sandbox, r Record) {
	for _, c := range r.Checkpoints {
		m.commitCheckpointLater(s, c)
	}
	if r.LastCheckpoint == len(r.Checkpoints) {
		return
	}
	isDeleted := func(id int) bool {
		_, err := r.checkpoint(id)
		return err != nil && id > 0 && id <= r.LastCheckpoint
	}
	m.background(func() {
		m.retry(s.ctx, "removing a name", r.ID, func() error { return m.deleteCheckpointNames(r.ID, isDeleted) })
	})
}

const captureDamaged = "its capture in staging is damaged or missing"

func hostBoot() time.Time {
	var info syscall.Sysinfo_t
	_ = syscall.Sysinfo(&info) // it fails only for a bad address
	return time.Now().Add(-time.Duration(info.Uptime) * time.Second)
}

func (m *Manager) recoverPaused(s *sandbox, v view, adopted bool) {
	m.show(s, v)
	if !v.Durable() || v.Saved == nil && m.opts.Cluster != nil { // which was paused while the node was alone
		m.commitLater(s, v.Record)
	} else if v.Saved != nil && !adopted {
		m.offerAgain(s)
	}
	if left := time.Until(v.EndAt); v.Parked && left > 0 {
		if _, err := m.resume(s, v.Record, left); err != nil {
			m.noteAt(slog.LevelError, s, "cannot resume a sandbox, which stays paused", "error", err)
		}
	}
}

// Close waits for the transitions in progress and with park pauses every running
// sandbox, for the next Open to resume. It returns how many run on; those need the
// block server.
func (m *Manager) Close(park bool) (running int) {
	if park && m.opts.Cluster != nil {
		m.leave()
	}
	m.beginClosing()
	m.work.Wait()
	m.each(m.all(), func(s *sandbox, v view) {
		if v.State == Running && park {
			m.park(s, v)
		}
		m.endIfDead(s)
		m.setTimer(s, time.Time{})
		m.syncRecord(v.ID)
	})
	if err := m.endings.flush(); err != nil {
		m.opts.Log.Error("cannot store the endings of some sandboxes", "error", err)
	}
	for _, s := range m.all() {
		if vm := s.now.Load().machine; vm != nil && vm.Alive().Err() == nil {
			running++
		}
	}
	return running
}

func (m *Manager) beginClosing() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.cancel()
}

// park pauses a sandbox so that, should the node stay down past its deadline, it
// meets the same end as if it had run.
func (m *Manager) park(s *sandbox, v view) {
	v.Parked, v.ExpiresAt = true, v.EndAt
	if v.AutoPause {
		v.ExpiresAt = after(v.EndAt, m.expiryRetention(v.Record))
	}
	if err := m.pause(s, v); err != nil {
		m.opts.Log.Error("cannot pause a sandbox before stopping", "sandbox", v.ID, "error", err)
	}
}
