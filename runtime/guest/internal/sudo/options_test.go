package sudo

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParse(t *testing.T) {
	for line, want := range map[string]options{
		"ls -u x":                            {command: []string{"ls", "-u", "x"}},
		"-EHnu me A=1 -g#7 env B=2":          {keepEnv: true, user: "me", group: "7", env: []string{"A=1"}, command: []string{"env", "B=2"}},
		"--user=me --preserve-env=A,B -- -x": {user: "me", keep: []string{"A", "B"}, command: []string{"-x"}},
		"--user me -S -p ask --login":        {user: "me", login: true},
		"-s ./a=b":                           {shell: true, command: []string{"./a=b"}},
		"-v":                                 {noop: true},
	} {
		got, err := parse(strings.Fields(line))
		require.NoError(t, err, line)
		require.Equal(t, want, got, line)
	}
	for line, want := range map[string]string{"": "usage", "-is": "usage", "-u": "needs a value", "-b ls": "no option -b", "--chroot=/ ls": "no option --chroot"} {
		_, err := parse(strings.Fields(line))
		require.ErrorContains(t, err, want, line)
	}
}
