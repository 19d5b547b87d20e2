// Package dockerfile turns a Dockerfile into the steps of a template's build.
package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"aenv/cmd/aenv/internal/buildcontext"
	"aenv/server/api"
)

// Options are what a conversion needs besides the text.
type Options struct {
	Name    string // of the file, for messages
	Context *buildcontext.Context
	Args    map[string]string
	Arch    string // the node's, as Go spells it
}

// Plan is a converted Dockerfile.
type Plan struct {
	From     string // an image or a template
	FromLine int
	Steps    []Step
	StartCmd string
	ReadyCmd string
	// Notes name what was passed over.
	Notes []string
}

// Step is a build's step and its origin. The FilesHash of a COPY is left to the caller.
type Step struct {
	api.Step
	Line  int
	Files *buildcontext.Files // of a COPY
}

type converter struct {
	Options
	plan Plan
	line int
	vars *variables

	usedArgs                    map[string]bool
	shell                       []string
	entrypoint, cmd, healthTest []string
}

// Convert reads a Dockerfile whose lines end with LF. Whatever a build cannot
// honour is an error that names its line.
func Convert(text string, o Options) (Plan, error) {
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		line := 1
		if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
			line = max(located.Locations[0][0].Start.Line, 1)
		}
		if strings.Contains(err.Error(), "unterminated heredoc") {
			err = fmt.Errorf("%w: its closing word must stand alone on a line, with no space before or after it", err)
		}
		return Plan{}, fmt.Errorf("%s:%d: %w", o.Name, line, err)
	}
	c := &converter{Options: o, vars: newVariables(parsed.EscapeToken, o.Arch), usedArgs: map[string]bool{}, shell: []string{"/bin/sh", "-c"}}
	for _, node := range parsed.AST.Children {
		c.line = node.StartLine
		if err := c.instruction(node); err != nil {
			return Plan{}, fmt.Errorf("%s:%d: %w", o.Name, c.line, err)
		}
	}
	if c.plan.From == "" {
		return Plan{}, fmt.Errorf("%s has no FROM", o.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(o.Args)) {
		if !c.usedArgs[name] {
			c.plan.Notes = append(c.plan.Notes, fmt.Sprintf("%s has no ARG %s, so that --build-arg does nothing", o.Name, name))
		}
	}
	c.plan.StartCmd, c.plan.ReadyCmd = script(slices.Concat(c.entrypoint, c.cmd)), script(c.healthTest)
	return c.plan, nil
}

func (c *converter) instruction(node *parser.Node) error {
	keyword := strings.ToUpper(node.Value)
	if keyword == "RUN" {
		if err := checkRunFlags(node.Flags); err != nil {
			return err
		}
	}
	parsed, err := instructions.ParseInstruction(node)
	if err != nil {
		return err
	}
	if c.plan.From == "" && keyword != "FROM" && keyword != "ARG" {
		return fmt.Errorf("%s comes before FROM", keyword)
	}
	switch i := parsed.(type) {
	case *instructions.Stage:
		return c.from(i)
	case *instructions.ArgCommand:
		return c.arg(i)
	case *instructions.EnvCommand:
		return c.env(i)
	case *instructions.RunCommand:
		return c.run(i)
	case *instructions.CopyCommand:
		return c.copy(i)
	case *instructions.AddCommand:
		return c.add(i)
	case *instructions.WorkdirCommand:
		return c.stepOfWord(api.StepWorkDir, i.Path)
	case *instructions.UserCommand:
		return c.stepOfWord(api.StepUser, i.User)
	case *instructions.ShellCommand:
		c.shell = i.Shell
	case *instructions.EntrypointCommand:
		c.entrypoint = c.argv(i.ShellDependantCmdLine)
	case *instructions.CmdCommand:
		c.cmd = c.argv(i.ShellDependantCmdLine)
	case *instructions.HealthCheckCommand:
		test := i.Health.Test // its kind, then the command
		c.healthTest = c.argv(instructions.ShellDependantCmdLine{CmdLine: test[1:], PrependShell: test[0] == "CMD-SHELL"})
	case *instructions.ExposeCommand:
		c.note("EXPOSE is not needed: the proxy reaches every port")
	case *instructions.LabelCommand, *instructions.MaintainerCommand, *instructions.VolumeCommand, *instructions.StopSignalCommand:
		c.note(keyword + " has no effect on a template")
	default:
		return fmt.Errorf("%s is not supported", keyword)
	}
	return nil
}

func (c *converter) from(stage *instructions.Stage) error {
	if c.plan.From != "" {
		return errors.New("a second FROM is not supported; build a multi-stage file with Docker, push the image, and 'aenv pull' it")
	}
	base, err := c.vars.expand(stage.BaseName)
	platform, platformErr := c.vars.expand(stage.Platform)
	system, arch, _ := strings.Cut(platform, "/")
	arch, _, _ = strings.Cut(arch, "/")
	switch err = cmp.Or(err, platformErr); {
	case err != nil:
		return err
	case base == "":
		return fmt.Errorf("FROM %s is empty; give its ARG a default, or pass --build-arg", stage.BaseName)
	case base == "scratch":
		return errors.New("FROM scratch is not supported; import a root file system with 'aenv-repo import tar:FILE NAME', and build FROM that name")
	case platform != "" && (system != "linux" || arch != "" && GoArch(arch) != c.Arch):
		return fmt.Errorf("FROM --platform=%s is not supported: the node runs linux/%s", platform, c.Arch)
	}
	c.plan.From, c.plan.FromLine = base, c.line
	c.vars.enterStage()
	c.passProxies()
	return nil
}

// GoArch spells an architecture as Go and Docker do.
func GoArch(name string) string {
	return cmp.Or(map[string]string{"x86_64": "amd64", "aarch64": "arm64"}[name], name)
}

func (c *converter) step(kind string, args ...string) {
	c.plan.Steps = append(c.plan.Steps, Step{Step: api.Step{Type: kind, Args: args}, Line: c.line})
}

func (c *converter) stepOfWord(kind, word string) error {
	word, err := c.vars.forNode(word)
	c.step(kind, word)
	return err
}

func (c *converter) note(text string) {
	c.plan.Notes = append(c.plan.Notes, fmt.Sprintf("%s:%d: %s", c.Name, c.line, text))
}
