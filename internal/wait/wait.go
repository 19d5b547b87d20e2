// Package wait is how all the other packages sleep, and try again.
package wait

import (
	"context"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// For reports whether d passed before ctx ended.
func For(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Doubling gives pauses of half to all of a step, which doubles from first up to longest.
func Doubling(first, longest time.Duration) *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: first * 3 / 4, MaxInterval: longest * 3 / 4, Multiplier: 2, RandomizationFactor: 1. / 3}
}

// Retry calls try, with Doubling pauses, until it succeeds or gives a Final error. If ctx
// ends first, the error has both its cause and the last failure. Tries count from 1.
func Retry(ctx context.Context, first, longest time.Duration, try func(number int) error) error {
	var last error
	tries := 0
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		tries++
		last = try(tries)
		return struct{}{}, last
	}, backoff.WithBackOff(Doubling(first, longest)), backoff.WithMaxElapsedTime(0))
	if _, final := last.(*backoff.PermanentError); err == nil || final { //nolint:errorlint // Final is the outermost.
		return err
	}
	return fmt.Errorf("%w: %w", err, last)
}

// Final has Retry return err as it is, also if that is nil.
func Final(err error) error { return backoff.Permanent(err) }
