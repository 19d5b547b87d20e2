package build

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

const (
	// defaultPath is what the guest gives a command whose image sets no PATH.
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// maxEnv bounds all variables together, well within what Linux allows.
	maxEnv = 1 << 20
)

// expander puts variables into the words of one step, and keeps the first error.
type expander struct {
	vars   map[string]string
	docker bool
	handed int // bytes of values
	err    error
}

// word expands a Dockerfile's word, or else one in which only $ is special.
func (e *expander) word(text string) string {
	lex := shell.NewLex('\\')
	if !e.docker {
		lex = shell.NewLex(0) // no word holds NUL
		lex.SkipProcessQuotes = true
	}
	expanded, _, err := lex.ProcessWord(text, e)
	e.err = cmp.Or(e.err, err)
	return expanded
}

// name is word for what must not be empty.
func (e *expander) name(text string) string {
	expanded := e.word(text)
	if expanded == "" {
		e.err = cmp.Or(e.err, fmt.Errorf("%.100q expands to nothing", text))
	}
	return expanded
}

// Get is for the lexer.
func (e *expander) Get(name string) (string, bool) {
	value, ok := e.vars[name]
	switch {
	case ok:
	case name == "PATH":
		value, ok = defaultPath, true
	case name == "HOME" && !e.docker: // E2B expands in a shell of root's
		value, ok = "/root", true
	}
	if e.handed += len(value); e.handed > maxEnv {
		e.err = cmp.Or(e.err, fmt.Errorf("it expands to more than %d bytes", maxEnv))
		return "", ok
	}
	return value, ok
}

// Keys is for the lexer.
func (e *expander) Keys() []string { return slices.Collect(maps.Keys(e.vars)) }

func checkEnvSize(vars map[string]string) error {
	size := 0
	for name, value := range vars {
		size += len(name) + len(value) + 2
	}
	if size > maxEnv {
		return fmt.Errorf("the variables have %d bytes in all, and the limit is %d", size, maxEnv)
	}
	return nil
}
