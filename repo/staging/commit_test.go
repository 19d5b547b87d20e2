package staging

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"aenv/repo"
)

const (
	patience = time.Minute
	poll     = 2 * time.Millisecond
)

var errOutage = errors.New("the store is out")

func TestSupersededGenerationsUploadNoDeadData(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	for i := range 5 {
		n.seal(r, fmt.Sprint("c", i), false, randomPages(uint64(i), 0, 64))
	}
	_, m := n.commit("c4", r.want)
	require.Len(t, m.Volumes[0].Layers, 1)
	require.InDelta(t, 64*pageSize, n.uploaded.Load(), pageSize)
	n.commit("c1", randomPages(1, 0, 64))
}

func TestLaterCaptureUploadsOnlyWhatIsNew(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	n.seal(r, "old", false, randomPages(1, 0, 256))
	old := maps.Clone(r.want)
	n.seal(r, "early", false, randomPages(2, 300, 4))
	early := maps.Clone(r.want)
	_, first := n.commit("old", old)
	require.NoError(t, errors.Join(r.Close(), n.area.Close()))

	n.open()
	n.uploaded.Store(0)
	parent, _ := n.commit("old", old)
	r = n.resume("old", old)
	n.seal(r, "late", false, randomPages(3, 10, 4))
	n.commit("early", early)
	_, m := n.commit("late", r.want)
	require.InDelta(t, 8*pageSize, n.uploaded.Load(), pageSize)
	require.Equal(t, first.Volumes[0].Layers, m.Volumes[0].Layers[:1])
	require.Equal(t, parent, m.Parent)
}

func TestDroppedForkPointIsUploadedOnce(t *testing.T) {
	n := newNode(t)
	source := n.boot()
	n.seal(source, "fork", true, randomPages(100, 0, 256))
	var children []*run
	for i := range 16 {
		children = append(children, n.resume("fork", source.want))
		n.seal(children[i], fmt.Sprint("child", i), false, randomPages(uint64(i), int64(i), 1))
	}
	require.NoError(t, n.area.Drop("fork"))
	var commits sync.WaitGroup
	for i := range 32 {
		commits.Go(func() {
			_, err := n.area.Commit(t.Context(), fmt.Sprint("child", i/2))
			assert.NoError(t, err)
		})
	}
	commits.Wait()
	require.InDelta(t, (256+16)*pageSize, n.uploaded.Load(), 4*pageSize)
	var shared []repo.Digest
	for i, child := range children {
		_, m := n.commit(fmt.Sprint("child", i), child.want)
		require.Len(t, m.Volumes[0].Layers, 2)
		shared = append(shared, m.Volumes[0].Layers[0])
	}
	require.Len(t, slices.Compact(shared), 1)

	// Runs and captures are still there, but need no staged file any more.
	require.Eventually(t, func() bool { return n.stagedBytes() == 0 && len(n.files()) == 16 }, patience, poll)
}

func TestZeroPagesHideTheParentAndTakeNoRoom(t *testing.T) {
	n := newNode(t)
	r := n.boot()
	n.seal(r, "data", true, randomPages(1, 0, 3))
	n.seal(r, "zeros", false, pages{pageSize: make([]byte, pageSize)})
	_, m := n.commit("zeros", r.want)
	for e, err := range n.volume(m).Extents(t.Context(), pageSize, pageSize) {
		require.NoError(t, err)
		require.Nil(t, e.Chunk)
	}
}

func TestStacksStayShallow(t *testing.T) {
	for _, forks := range []bool{false, true} {
		n := newNode(t)
		r := n.boot()
		for i := range 300 { // nobody asks for a commit
			n.seal(r, "c", forks, randomPages(uint64(i), int64(i), 2))
			require.NoError(t, n.area.Drop("c"))
			files, volume := r.Layers()[0].View(nil)
			require.LessOrEqual(t, len(files), maxDepth)
			require.LessOrEqual(t, len(volume.Layers), 32)
		}
		n.seal(r, "last", false, randomPages(0, 0, 1))
		n.commit("last", r.want)
	}
}

func TestOutageBoundsDepthWithErrFull(t *testing.T) {
	n := newNode(t)
	n.store.onWrite(func(context.Context) error { return errOutage })
	r := n.boot()
	for i := range maxDepth {
		n.seal(r, fmt.Sprint("c", i), false, randomPages(uint64(i), int64(i), 1))
	}
	_, err := r.Begin(t.Context(), "more", 0)
	require.ErrorIs(t, err, ErrFull)
	require.ErrorIs(t, err, errOutage)
	n.store.heal()
	n.seal(r, "more", false, randomPages(99, 0, 1))
	n.commit("more", r.want)
}

func TestCommitSurvivesTheFailureOfEachWrite(t *testing.T) {
	for failing := int64(1); ; failing++ {
		n := newNode(t)
		r := n.boot()
		n.seal(r, "fork", true, randomPages(1, 0, 20))
		n.seal(r, "c", false, randomPages(2, 10, 20))
		var writes atomic.Int64
		n.store.onWrite(func(context.Context) error {
			if writes.Add(1) == failing {
				return errOutage
			}
			return nil
		})
		_, err := n.area.Commit(t.Context(), "c")
		if writes.Load() < failing {
			require.NoError(t, err)
			require.Greater(t, failing, int64(5))
			return
		}
		require.ErrorIs(t, err, errOutage)
		n.commit("c", r.want)
	}
}

func TestDropDuringCommit(t *testing.T) {
	for _, shared := range []bool{false, true} {
		n := newNode(t)
		r := n.boot()
		n.seal(r, "c", shared, randomPages(1, 0, 20))
		writing, proceed := make(chan struct{}, 100), make(chan struct{})
		n.store.onWrite(func(ctx context.Context) error {
			writing <- struct{}{}
			<-proceed
			return ctx.Err()
		})
		result := make(chan error)
		go func() {
			_, err := n.area.Commit(t.Context(), "c")
			result <- err
		}()
		<-writing
		require.NoError(t, n.area.Drop("c"))
		close(proceed)
		if shared {
			require.NoError(t, <-result)
		} else {
			require.ErrorIs(t, <-result, repo.ErrNotFound)
		}
		n.seal(r, "c", false, randomPages(2, 30, 1))
		n.commit("c", r.want)
	}
}

func TestUploadGivesWayToReadsButNotForEver(t *testing.T) {
	quiet := newPacer(func() uint64 { return 7 })
	require.NoError(t, quiet.yield(t.Context()))
	require.Zero(t, quiet.waited)

	var reads uint64
	busy := newPacer(func() uint64 { reads++; return reads })
	require.NoError(t, busy.yield(t.Context()))
	require.GreaterOrEqual(t, busy.waited, grace)
}
