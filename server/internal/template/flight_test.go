package template

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func TestAFlightEndsWithItsLastFollowerUnlessACreateHasAsked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := NewCatalog(nil, nil, Options{})
		var running context.Context
		var say Log
		ask := func(log Log) (leave func()) {
			ctx, cancel := context.WithCancel(t.Context())
			go func() {
				_, _ = c.share(ctx, "key", log, func(ctx context.Context, log Log) (repo.Digest, error) {
					running, say = ctx, log
					<-ctx.Done()
					return repo.Digest{}, ctx.Err()
				})
			}()
			synctest.Wait()
			return func() { cancel(); synctest.Wait() }
		}
		var heard []string
		hear := func(line string) { heard = append(heard, line) }
		first, second := ask(hear), ask(hear)
		say("both")
		first()
		say("one")
		require.Equal(t, []string{"both", "both", "one"}, heard)
		require.NoError(t, running.Err())
		second()
		require.Error(t, running.Err())

		follower, create := ask(hear), ask(nil)
		create()
		follower()
		require.NoError(t, running.Err())
		c.Close()
		require.Error(t, running.Err())
	})
}
