package ui

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const hostile = "a\x1b]0;title\a\u009b2J\u202e\t\n\x7fé"

func TestTextStaysText(t *testing.T) {
	var table, document strings.Builder
	require.NoError(t, Table(&table, [][]string{{"ID", "NOTE", "LAST"}, {"1234", "", hostile}}))
	require.Equal(t, "ID    NOTE  LAST\n"+`1234  -     a\x1b]0;title\a\u009b2J\u202e\t\n\x7fé`+"\n", table.String())

	require.NoError(t, JSON(&document, hostile))
	require.False(t, strings.ContainsAny(document.String(), "\x1b\a\u009b\x7f"))
	var back string
	require.NoError(t, json.Unmarshal([]byte(document.String()), &back))
	require.Equal(t, hostile, back)

	require.Equal(t, `done    ok\x1b]0;x`, LogLine("10%\r50%\r\x1b[1;32mdone\x1b[0m\tok\x1b]0;x\r"))
}

func TestTimes(t *testing.T) {
	for d, want := range map[time.Duration]string{0: "0s", 119 * time.Second: "119s", 299 * time.Second: "5m", 3 * time.Hour: "3h", -167 * time.Hour: "7d"} {
		require.Equal(t, want, Span(d))
	}
	require.Equal(t, "in 5h", When(time.Now().Add(5*time.Hour)))
	require.Equal(t, "5h ago", When(time.Now().Add(-5*time.Hour)))
	require.Empty(t, When(time.Time{}))
}

func TestStatus(t *testing.T) {
	require.Equal(t, "(2.0 s)", status(0, 0, 2*time.Second))
	require.Equal(t, "4.0 MiB, 2.0 MiB/s", status(4<<20, 0, 2*time.Second))
	require.Equal(t, "4.0 MiB of 16 MiB (25%), 2.0 MiB/s", status(4<<20, 16<<20, 2*time.Second))
}
