package dockerfile

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"aenv/server/api"
)

const maxValue = 128 << 10

// variables follows ARG and ENV as far as a client can. Only the node knows the
// image's variables, so it expands all words but those that choose the base or
// local files.
type variables struct {
	escape rune
	values values
	// global holds the ARGs before FROM. It is nil until FROM.
	global values
	// known says of each declared name whether values tells the truth about it.
	known map[string]bool
}

type values map[string]string

func (v values) Get(name string) (string, bool) {
	value, ok := v[name]
	return value, ok
}

func (v values) Keys() []string { return slices.Sorted(maps.Keys(v)) }

func newVariables(escape rune, arch string) *variables {
	v := &variables{escape: escape, values: values{}, known: map[string]bool{}}
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(v.values, values{side + "PLATFORM": "linux/" + arch, side + "OS": "linux", side + "ARCH": arch, side + "VARIANT": ""})
	}
	return v
}

func (v *variables) enterStage() { v.global, v.values, v.known = v.values, values{}, map[string]bool{} }

// evaluate also names a variable of word's whose value only the node knows, if there is one.
func (v *variables) evaluate(lex *shell.Lex, word string) (value, unknown string, err error) {
	result, err := lex.ProcessWordWithMatches(word, v.values)
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(result.Matched)), slices.Sorted(maps.Keys(result.Unmatched))) {
		if v.global != nil && !v.known[name] && isName(name) {
			return "", name, nil
		}
	}
	return result.Result, "", err
}

func isName(s string) bool {
	return s != "" && (s[0] == '_' || s[0] >= 'A' && s[0] <= 'Z' || s[0] >= 'a' && s[0] <= 'z')
}

func (v *variables) expand(word string) (string, error) {
	value, unknown, err := v.evaluate(shell.NewLex(v.escape), word)
	if unknown != "" {
		return "", fmt.Errorf("%s is needed before the build begins, when the image's variables are not known; set %s with ARG or ENV", word, unknown)
	}
	return value, err
}

func (v *variables) expandDocument(text string) (string, error) {
	lex := shell.NewLex(v.escape)
	lex.SkipProcessQuotes = true
	value, unknown, err := v.evaluate(lex, text)
	if unknown != "" {
		return "", fmt.Errorf(`the here-document uses $%s before the image's variables are known; set it with ARG or ENV, or keep the text as it is with <<"EOF"`, unknown)
	}
	return value, err
}

// forNode checks a word, and returns it as the node reads it: with a backslash for its escape.
func (v *variables) forNode(word string) (string, error) {
	if v.escape != '\\' && strings.ContainsAny(word, "\\`") {
		value, err := v.expand(word)
		return literal(value), err
	}
	_, _, err := v.evaluate(shell.NewLex(v.escape), word)
	return word, err
}

// literal returns a word that expands to value.
var literal = strings.NewReplacer(`\`, `\\`, `$`, `\$`, `"`, `\"`, `'`, `\'`, `<`, `\<`).Replace

// assign takes names and the node's words in turns, and expands all before it sets any.
func (v *variables) assign(pairs ...string) error {
	set, known := values{}, map[string]bool{}
	for pair := range slices.Chunk(pairs, 2) {
		value, unknown, err := v.evaluate(shell.NewLex('\\'), pair[1])
		if err != nil {
			return err
		} else if len(value) > maxValue {
			return fmt.Errorf("%s is longer than the 128 KiB that Linux allows", pair[0])
		}
		set[pair[0]], known[pair[0]] = value, unknown == ""
	}
	maps.Copy(v.values, set)
	maps.Copy(v.known, known)
	return nil
}

func (c *converter) env(i *instructions.EnvCommand) error {
	var pairs []string
	for _, pair := range i.Env {
		name, err := c.vars.expand(pair.Key)
		word, wordErr := c.vars.forNode(pair.Value)
		if err := cmp.Or(err, wordErr); err != nil {
			return err
		}
		pairs = append(pairs, name, word)
	}
	c.step(api.StepEnv, pairs...)
	return c.vars.assign(pairs...)
}

func (c *converter) arg(i *instructions.ArgCommand) (err error) {
	for _, arg := range i.Args {
		c.usedArgs[arg.Key] = true
		var word string
		if given, ok := c.Args[arg.Key]; ok {
			word = literal(given)
		} else if arg.Value != nil {
			if word, err = c.vars.forNode(*arg.Value); err != nil {
				return err
			}
		} else if inherited, ok := c.vars.global[arg.Key]; ok {
			word = literal(inherited)
		} else {
			if _, declared := c.vars.known[arg.Key]; !declared {
				c.vars.known[arg.Key] = true // to be unset
			}
			continue
		}
		if err := c.vars.assign(arg.Key, word); err != nil {
			return err
		}
		if c.plan.From != "" {
			c.step(api.StepArg, arg.Key, word)
		}
	}
	return nil
}

// passProxies passes on the build arguments that need no ARG.
func (c *converter) passProxies() {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(c.Args)) {
		if slices.Contains([]string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}, strings.ToLower(name)) {
			c.usedArgs[name] = true
			pairs = append(pairs, name, literal(c.Args[name]))
		}
	}
	if pairs != nil {
		c.step(api.StepArg, pairs...)
	}
}
