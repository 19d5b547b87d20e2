package wait

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPausesDoubleUpToTheLongest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		last := time.Now()
		err := Retry(t.Context(), time.Second, 4*time.Second, func(try int) error {
			step := []time.Duration{0, 1, 2, 4, 4}[try-1] * time.Second
			require.InDelta(t, step*3/4, time.Since(last), float64(step/4+1))
			if last = time.Now(); try == 5 {
				return Final(io.ErrClosedPipe)
			}
			return io.EOF
		})
		require.Equal(t, io.ErrClosedPipe, err)
	})
}

func TestGivingUpNamesTheLastFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err := Retry(ctx, time.Second, time.Minute, func(int) error { return io.EOF })
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, io.EOF)
		require.NoError(t, Retry(ctx, time.Second, time.Minute, func(int) error { return Final(nil) }))
		require.False(t, For(ctx, time.Second))
	})
}
