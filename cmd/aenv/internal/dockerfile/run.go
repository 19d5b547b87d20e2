package dockerfile

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"aenv/server/api"
)

// runFile runs its first argument as a program's text, and leaves no file behind.
const runFile = `f=/tmp/.heredoc-$$; printf %s "$1" >$f && chmod 700 $f && $f; s=$?; rm -f $f; exit $s`

func checkRunFlags(flags []string) error {
	for _, flag := range flags {
		if flag != "--network=default" && flag != "--security=sandbox" {
			return fmt.Errorf("RUN %s is not supported", flag)
		}
	}
	return nil
}

func (c *converter) run(i *instructions.RunCommand) error {
	if strings.Join(i.CmdLine, "") == "" {
		return errors.New("RUN needs a command")
	}
	line := i.ShellDependantCmdLine
	if len(i.Files) > 0 && parser.MustParseHeredoc(i.CmdLine[0]) != nil {
		text := i.Files[0].Data
		if i.Files[0].Chomp {
			text = parser.ChompHeredocContent(text)
		}
		if line.CmdLine = []string{text}; strings.HasPrefix(text, "#!") {
			line = instructions.ShellDependantCmdLine{CmdLine: []string{"/bin/sh", "-c", runFile, "sh", text}}
		}
	} else {
		for _, file := range i.Files {
			line.CmdLine = []string{line.CmdLine[0] + "\n" + file.Data + file.Name}
		}
	}
	c.step(api.StepExec, c.argv(line)...)
	return nil
}

func (c *converter) argv(line instructions.ShellDependantCmdLine) []string {
	if line.PrependShell && len(line.CmdLine) > 0 {
		return slices.Concat(c.shell, []string{strings.Join(line.CmdLine, " ")})
	}
	return line.CmdLine
}

var plainWord = regexp.MustCompile(`^[\w@%+:,./-]+$`)

// script returns a shell's command that runs argv.
func script(argv []string) string {
	if len(argv) == 0 {
		return ""
	}
	words := []string{"exec"}
	for _, word := range argv {
		if !plainWord.MatchString(word) {
			word = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}
