package transcript

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLines(t *testing.T) {
	long := strings.Repeat("x", maxLine-1)
	for text, want := range map[string][]string{
		"a\r\n\n  \n\tb":                       {"a", "\tb"},
		"10%\r50%\r100%\r\ndone\n":             {"100%", "done"},
		"\x1b[1;31mred\x1b[0m\x1b]0;t\a\u009b": {"red]0;t"},
		"bad \xff\x00\n":                       {"bad \ufffd"},
		long + "é and more":                    {long + "é", " and more"},
	} {
		for _, size := range []int{1, len(text)} {
			var got []string
			w := lines{take: func(line string) { got = append(got, line) }}
			for part := range slices.Chunk([]byte(text), size) {
				_, err := w.Write(part)
				require.NoError(t, err)
			}
			w.flush()
			require.Equal(t, want, got)
		}
	}
}
