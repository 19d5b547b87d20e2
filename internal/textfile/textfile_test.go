package textfile

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDecode(t *testing.T) {
	for _, saved := range []string{"é\nb\n", "é\r\nb\r\n", "é\rb\r", "\ufeffé\r\nb\n", "\xff\xfe\xe9\x00\r\x00\n\x00b\x00\n\x00", "\xfe\xff\x00\xe9\x00\n\x00b\x00\n"} {
		text, err := Decode(strings.NewReader(saved))
		require.NoError(t, err, "%q", saved)
		require.Equal(t, "é\nb\n", text, "%q", saved)
	}
	text, err := Decode(strings.NewReader("# caf\xe9\na"))
	require.NoError(t, err)
	require.Equal(t, "# caf?\na", text)

	for saved, want := range map[string]string{"a\ncaf\xe9": "line 2 is not UTF-8", "a\x00\n\x00": "line 1 is not UTF-8", strings.Repeat("a", maxBytes+1): "1 MiB"} {
		_, err := Decode(strings.NewReader(saved))
		require.ErrorContains(t, err, want)
	}
}
