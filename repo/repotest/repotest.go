// Package repotest makes repositories for tests.
package repotest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/location"
)

// New returns an empty repository in a temporary directory, whose path is its String.
func New(t testing.TB) *repo.Repo {
	t.Helper()
	r, err := location.Init(t.Context(), t.TempDir())
	require.NoError(t, err)
	return r
}
