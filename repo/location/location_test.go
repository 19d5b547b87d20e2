package location_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/location"
	"aenv/repo/store/oss/osstest"
)

func TestInitThenOpen(t *testing.T) {
	for name, place := range map[string]func(*testing.T) string{
		"path":     (*testing.T).TempDir,
		"posix_fs": func(t *testing.T) string { return "posix_fs://" + t.TempDir() },
		"file":     func(t *testing.T) string { return "file://" + t.TempDir() },
		"s3": func(t *testing.T) string {
			server, _ := osstest.New(t)
			return server.Location("fleet")
		},
	} {
		t.Run(name, func(t *testing.T) {
			place := place(t)
			_, err := location.Open(t.Context(), place)
			require.ErrorIs(t, err, repo.ErrNotFound)
			made, err := location.Init(t.Context(), place)
			require.NoError(t, err)
			_, err = location.Init(t.Context(), place)
			require.ErrorIs(t, err, repo.ErrConflict)
			opened, err := location.Open(t.Context(), made.String())
			require.NoError(t, err)
			require.Equal(t, made.ID(), opened.ID())
		})
	}
}

func TestBadLocations(t *testing.T) {
	for place, want := range map[string]string{
		"":                       "is empty",
		"file://":                "is empty",
		"gs://id:hunter2@bucket": `unknown kind of repository "gs://"`,
		"s3://id:hunter2@bucket": "must not hold credentials",
	} {
		_, err := location.Open(t.Context(), place)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
