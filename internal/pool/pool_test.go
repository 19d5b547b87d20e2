package pool

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// stock is a pool of numbers, each of which takes 10 ms to make.
type stock struct {
	*Pool[int]
	mu        sync.Mutex
	made      int
	staleUpTo int
	broken    error
	failures  int
	discarded []int
}

func (s *stock) with(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func run(t *testing.T, test func(*testing.T, *stock, context.CancelFunc)) {
	synctest.Test(t, func(t *testing.T) {
		s := new(stock)
		s.Pool = New(Recipe[int]{
			Size: 4,
			Make: func(context.Context) (n int, err error) {
				time.Sleep(10 * time.Millisecond)
				s.with(func() { s.made++; n, err = s.made, s.broken })
				return n, err
			},
			Good:    func(_ context.Context, n int) (good bool) { s.with(func() { good = n > s.staleUpTo }); return good },
			Discard: func(n int) { s.with(func() { s.discarded = append(s.discarded, n) }) },
			Failed:  func(error) { s.with(func() { s.failures++ }) },
		})
		ctx, cancel := context.WithCancel(t.Context())
		go s.Run(ctx)
		test(t, s, cancel)
		cancel()
	})
}

func TestRefillsOutOfTheWay(t *testing.T) {
	run(t, func(t *testing.T, s *stock, stop context.CancelFunc) {
		time.Sleep(time.Second)
		_, ok := s.Take(func(n int) bool { return n > 4 })
		require.False(t, ok)
		first, _ := s.Take(Any)
		require.Equal(t, 1, first)
		time.Sleep(lull - time.Second)
		require.Equal(t, 3, s.Len())
		s.Take(Any)
		time.Sleep(2 * brief)
		require.Equal(t, 4, s.Len())
		stop()
		synctest.Wait()
		require.ElementsMatch(t, []int{3, 4, 5, 6}, s.discarded)
	})
}

func TestGivesWay(t *testing.T) {
	run(t, func(t *testing.T, s *stock, _ context.CancelFunc) {
		time.Sleep(25 * time.Millisecond) // the third is being made
		s.Suspend(true)
		time.Sleep(3 * review)
		require.Zero(t, s.Len())
		s.with(func() { require.ElementsMatch(t, []int{1, 2, 3}, s.discarded) })
		s.Suspend(false)
		time.Sleep(time.Second)
		require.Equal(t, 4, s.Len())
	})
}

func TestReplacesStaleItemsAndOutlastsFailures(t *testing.T) {
	run(t, func(t *testing.T, s *stock, _ context.CancelFunc) {
		time.Sleep(time.Second)
		s.with(func() { s.staleUpTo, s.broken = 3, errors.New("broken") })
		time.Sleep(5 * review)
		require.Equal(t, 1, s.Len())
		s.with(func() {
			require.Equal(t, 1, s.failures)
			require.Less(t, s.made, 12, "it tries without a rest")
			s.broken = nil
		})
		time.Sleep(review)
		require.Equal(t, 4, s.Len())
	})
}
