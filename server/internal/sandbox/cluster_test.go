package sandbox_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
	"aenv/server/internal/sandbox/sandboxtest"
)

func withCluster(t *testing.T, saveInterval time.Duration, test func(t *testing.T, a, b *rig)) {
	synctest.Test(t, func(t *testing.T) {
		world := sandboxtest.NewWorld(1)
		member := func() *rig {
			n := world.NewNode()
			n.InCluster, n.Options.SaveInterval = true, saveInterval
			return newRig(t, n)
		}
		test(t, member(), member())
	})
}

func TestWritesToEtcd(t *testing.T) {
	withCluster(t, 0, func(t *testing.T, a, _ *rig) {
		id := a.create(time.Hour, "")
		a.pause(id)
		require.NoError(t, a.connect(id))
		time.Sleep(30 * time.Second) // after any commit, and before its timeout
		require.Zero(t, a.ClaimWrites(id))
		a.pause(id)
		time.Sleep(time.Minute)
		require.Equal(t, 1, a.ClaimWrites(id))
		require.NoError(t, a.connect(id))
		require.Equal(t, 3, a.ClaimWrites(id))
		require.NoError(t, a.Delete(id))
		time.Sleep(time.Minute)
		require.Equal(t, 4, a.ClaimWrites(id))
		require.Empty(t, a.Leftovers())
	})
}

func TestADurableSandboxMovesWithItsCheckpoints(t *testing.T) {
	withCluster(t, 0, func(t *testing.T, a, b *rig) {
		id := a.create(time.Hour, "")
		a.pause(id)
		time.Sleep(a.CommitDelay / 2)
		a.checkpoint(id)
		for r := a.get(id); !r.Durable(); r = a.get(id) {
			time.Sleep(10 * time.Millisecond)
		}
		a.CutOff()
		require.Equal(t, b.Process, b.Route(b.ctx, id))
		require.Len(t, b.get(id).Checkpoints, 1)
	})
}

func TestMovesPassAdmission(t *testing.T) {
	withCluster(t, time.Minute, func(t *testing.T, a, b *rig) {
		id := a.create(time.Hour, "moved")
		b.SetFull(true)
		require.Contains(t, a.Drain(a.ctx, a.Peers).Stayed[0].Message, "no memory")
		require.Equal(t, "moved", a.tell(id, ""))
		time.Sleep(2 * time.Minute)

		a.CutOff()
		a.EndLease()
		require.Nil(t, b.Route(b.ctx, id))
		b.SetFull(false)
		require.Equal(t, b.Process, b.Route(b.ctx, id))
		require.Equal(t, "moved", b.tell(id, ""))
		require.Equal(t, a.ID, b.get(id).Recovery.LostNode)
		require.NoError(t, a.Rejoin(a.ctx))
		require.Equal(t, api.Drain{Moved: 1, Stayed: []api.Stayed{}}, b.Drain(b.ctx, b.Peers))
		require.Equal(t, "moved", a.tell(id, ""))
	})
}

func TestAnEarlierOwnerLeavesAFailedSandboxItsCheckpoints(t *testing.T) {
	withCluster(t, 0, func(t *testing.T, a, b *rig) {
		id := a.create(time.Hour, "kept")
		a.checkpoint(id)
		a.pause(id)
		require.NoError(t, a.SetRetention(a.ctx, id, time.Minute))
		time.Sleep(2 * time.Second)
		a.CutOff()
		require.Equal(t, b.Process, b.Route(b.ctx, id))
		require.NoError(t, b.connect(id))
		b.KillVM(id)
		time.Sleep(2 * time.Minute) // in which the earlier owner's copy expires
		require.NoError(t, a.Rejoin(a.ctx))
		time.Sleep(2 * time.Minute)
		a.Collect()
		children, err := b.Fork(b.ctx, id, oneChild(1))
		require.NoError(t, err)
		require.Equal(t, "kept", b.tell(children[0].Record.ID, ""))
	})
}

func TestANodeThatJoinsOffersWhatItHasAndCannotLeaveWithIt(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		id := r.create(time.Hour, "")
		r.pause(id)
		time.Sleep(time.Minute)
		r.Stop()
		r.InCluster = true
		r.restartAfter(0)
		time.Sleep(time.Second)
		require.Equal(t, sandbox.Ownership{Claimed: true, Saved: r.get(id).Saved}, r.get(id).Ownership)
		r.Stop()
		r.InCluster = false
		_, err := r.Start(r.ctx)
		require.ErrorContains(t, err, "belongs to a cluster")
	})
}
