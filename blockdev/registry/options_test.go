package registry

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSources(t *testing.T) {
	o := Options{Mirrors: []string{"docker.io=hub.example/cache/", "other.example=wrong.example", "all.example:5000"}}
	sources, err := o.Sources("index.docker.io/library/debian")
	require.NoError(t, err)
	require.Equal(t, []string{"hub.example/cache/library/debian", "all.example:5000/library/debian", "index.docker.io/library/debian"}, sources)

	for _, bad := range []string{"", "=a.example", "a.example=", "nodot", "https://a.example", "a.example/UPPER"} {
		require.ErrorContains(t, Options{Mirrors: []string{bad}}.Check(), "is not [REGISTRY=]HOST", bad)
	}
	require.Error(t, Options{PlainHTTP: []string{"http://a.example"}}.Check())
	require.NoError(t, Options{PlainHTTP: []string{"*", "a.example:80"}}.Check())
}

func TestAllowsHTTP(t *testing.T) {
	o := Options{PlainHTTP: []string{"any.example", "one.example:5000"}}
	for address, want := range map[string]bool{
		"127.0.0.2:5000": true, "localhost": true, "[::1]:80": true, "any.example:1": true, "one.example:5000": true,
		"one.example:5001": false, "one.example": false, "10.0.0.1:5000": false, "127.0.0.1.example": false,
	} {
		require.Equal(t, want, o.AllowsHTTP(address), address)
		require.True(t, Options{PlainHTTP: []string{"*"}}.AllowsHTTP(address))
	}
}
