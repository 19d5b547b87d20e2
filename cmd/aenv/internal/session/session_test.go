package session

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEscape(t *testing.T) {
	for _, c := range []struct {
		typed, sent string
		hangUp      bool
	}{
		{"~.", "", true},
		{"ls\r~.more", "ls\r", true},
		{"cd ~.\r", "cd ~.\r", false},
		{"~/bin/x\r~\r", "~/bin/x\r~\r", false},
		{"~~.", "~.", false},
	} {
		var e escape
		var sent []byte
		hangUp := false
		for i := 0; i < len(c.typed) && !hangUp; i++ {
			var out []byte
			out, hangUp = e.filter([]byte{c.typed[i]})
			sent = append(sent, out...)
		}
		require.Equal(t, c.sent, string(sent), c.typed)
		require.Equal(t, c.hangUp, hangUp, c.typed)
	}
}

func TestModesAreUndone(t *testing.T) {
	const editor = "\x1b[?1049h\x1b[?25l\x1b[?1000;1006h\x1b[?7ltext"
	for output, want := range map[string]string{
		"":                                 "",
		"$ ":                               "\r\n",
		"\x1b[?2004h$ exit\r\n\x1b[?2004l": "",
		editor:                             "\x1b[?1000l\x1b[?1006l\x1b[?1049l\x1b[?25h\r\n",
		editor + "\x1b[?1006;1000l\x1b[?25h\x1b[?1049l\n": "",
	} {
		for _, step := range []int{1, 5, 1000} {
			var m modes
			for i := 0; i < len(output); i += step {
				m.watch([]byte(output[i:min(i+step, len(output))]))
			}
			require.Equal(t, want, m.undo(), "%q", output)
		}
	}
}
