package template

import (
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
)

func TestWhatCountsAsAnImage(t *testing.T) {
	for _, name := range strings.Fields("registry/task:123 registry.test/task localhost/task localhost:5000/a/b docker://python team/task@sha256:00") {
		require.True(t, IsImage(name), name)
	}
	for _, name := range append(strings.Fields("../../etc python python:3.13 team/task team/task:default sandboxes/x:1 build-cache/a:b"), "team/task:"+uuid.NewString()) {
		require.False(t, IsImage(name), name)
	}
}
