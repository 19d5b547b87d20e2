package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyATestWithoutACaseThatRanIsSkipped(t *testing.T) {
	var in, want, got strings.Builder
	for _, c := range [][3]string{
		{"A/x/y", "skip", "skip"}, {"A/x", "pass", "skip"}, {"A", "pass", "skip"},
		{"B/x", "skip", "skip"}, {"B/y", "pass", "pass"}, {"B", "pass", "pass"},
		{"C/x", "skip", "skip"}, {"C", "fail", "fail"}, {"D", "pass", "pass"}, {"", "pass", "pass"},
	} {
		const event = `{"Action":%q,"Package":"p","Test":%q}` + "\nno JSON\n"
		fmt.Fprintf(&in, event, c[1], c[0])
		fmt.Fprintf(&want, event, c[2], c[0])
	}
	require.NoError(t, relabel(&got, strings.NewReader(in.String())))
	require.Equal(t, want.String(), got.String())
}
