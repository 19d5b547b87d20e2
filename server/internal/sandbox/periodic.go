package sandbox

import (
	"context"
	"log/slog"
	"time"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/machine"
)

// saveWhileAlive offers other nodes a recent state of a run, for when this one is lost.
func (m *Manager) saveWhileAlive(s *sandbox, vm *machine.Machine) {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	defer context.AfterFunc(vm.Alive(), cancel)()
	for failed := false; sleep(ctx, m.opts.CheckpointInterval); {
		if !m.opts.Cluster.Safe() {
			continue
		}
		err := m.saveRunning(ctx, s, vm)
		if err != nil && !failed && ctx.Err() == nil {
			m.noteAt(slog.LevelWarn, s, "cannot take a periodic checkpoint", "error", err)
		}
		failed = err != nil
	}
}

func (m *Manager) saveRunning(ctx context.Context, s *sandbox, vm *machine.Machine) error {
	var source blockd.Source
	saved, id, release := Saved{Behind: true}, s.now.Load().ID, func() {}
	err := m.inTurn(ctx, s, func(_ *sandbox, v view) (err error) {
		if v.machine == vm {
			saved.Model, saved.Time = v.Model, time.Now().UTC()
			source.Capture, err = vm.Mark(false)
			release = m.hold(source)
		}
		if v.Named = true; err == nil {
			err = m.update(s, v)
		}
		return err
	})
	defer release()
	if err != nil || source.Capture == "" {
		return err
	}
	if saved.Manifest, err = m.opts.Host.Commit(ctx, source.Capture); err != nil {
		return err
	}
	if err := m.nameWhileAlive(s, repo.Ref{Name: savedName(id, saved.Manifest), Manifest: saved.Manifest}); err != nil {
		return err
	}
	return m.inTurn(s.ctx, s, func(s *sandbox, v view) error {
		if v.machine != vm {
			m.unsaveLater(id, saved.Manifest)
			return nil
		}
		return m.save(s, v, saved)
	})
}

// recoverFrom notes the loss of all that the sandbox has done since it was saved. Its
// timeout may have been extended since then.
func (r *Record) recoverFrom(lostNode string) {
	saved := *r.Saved
	saved.Behind = false
	r.Saved, r.Recovery = &saved, &api.Recovery{LostNode: lostNode, SavedAt: saved.Time, RecoveredAt: time.Now().UTC()}
	if least := after(time.Now(), minWakeTime); r.EndAt.Before(least) {
		r.EndAt = least
	}
}

func (m *Manager) noteRecovery(s *sandbox, r *api.Recovery) {
	m.noteAt(slog.LevelWarn, s, "its node was lost, and it goes on from its last checkpoint", "node", r.LostNode, "savedAt", r.SavedAt)
}

// fallBack recovers a sandbox on its own node, which has come back from a crash before
// another could take it. The caller has the turn.
func (m *Manager) fallBack(s *sandbox, v view) {
	v.Record = v.asSaved()
	v.recoverFrom(m.opts.Cluster.ID)
	m.noteRecovery(s, v.Recovery)
	m.recoverPaused(s, v, false)
}

// nameWhileAlive sets no name that the sandbox's end would leave behind.
func (m *Manager) nameWhileAlive(s *sandbox, ref repo.Ref) error {
	s.naming.Lock()
	defer s.naming.Unlock()
	if err := s.ctx.Err(); err != nil {
		return err
	}
	_, err := m.opts.Repo.SetName(m.ctx, ref)
	return err
}
