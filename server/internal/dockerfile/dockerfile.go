// Package dockerfile turns a Dockerfile into the steps that a builder can do. BuildKit's own
// front end decides what it means.
package dockerfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/client/llb"
	"github.com/moby/buildkit/frontend/dockerfile/dockerfile2llb"
	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerui"
	"github.com/moby/buildkit/solver/pb"
	capspb "github.com/moby/buildkit/util/apicaps/pb"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"aenv/internal/buildstep"
	"aenv/repo"
	"aenv/server/api"
)

// MaxInputs is how many disks a step can read besides the one that it changes: a machine has five drives.
const MaxInputs = 4

// Graph is a converted Dockerfile. Only the stages that its target needs are in it.
type Graph struct {
	// Steps come after all that they read.
	Steps  []Step
	Result Tree
	// Base is the name that the result descends from, if any.
	Base string
	// Lines has the line at which each image or template is first named.
	Lines map[string]int
	// Image is that of Base with the Dockerfile's changes. The flags say that a CMD or an ENTRYPOINT is among them, and a HEALTHCHECK.
	Image                   repo.Image
	SetsCommand, SetsHealth bool
	Proxy                   []string
	Notes                   []string
}

// Tree is a step's result, an image or a template, or what a path selects of the context. The zero one is empty.
type Tree struct {
	Step    int // from 1
	Name    string
	Context string
}

// Step is an instruction that changes files.
type Step struct {
	buildstep.Step
	Line   int
	Title  string
	Base   Tree
	Inputs []Tree
}

// A Resolver describes the image or the template of a name. It may be called concurrently.
type Resolver func(ctx context.Context, name string) (*repo.Image, error)

// Error is a fault of the Dockerfile's.
type Error struct {
	Line int // zero if it has none
	Err  error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// Convert fails with an *Error.
func Convert(ctx context.Context, file api.Dockerfile, resolve Resolver) (*Graph, error) {
	g, err := convert(ctx, file, resolve)
	if _, placed := errors.AsType[*Error](err); err == nil || placed {
		return g, err
	}
	failure := &Error{Err: err}
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
		failure.Line = located.Locations[0][0].Start.Line
	}
	if strings.Contains(err.Error(), "unterminated heredoc") {
		failure.Err = fmt.Errorf("%w: its closing word must stand alone on a line, with no space before or after it", err)
	}
	return nil, failure
}

func convert(ctx context.Context, file api.Dockerfile, resolve Resolver) (*Graph, error) {
	parsed, err := parser.Parse(strings.NewReader(file.Text))
	if err == nil {
		err = checkExpansion(parsed.AST, file.Args)
	}
	if err != nil {
		return nil, err
	}
	stages, globals, err := instructions.Parse(parsed.AST, nil)
	if err != nil {
		return nil, err
	}
	names := &names{resolve: resolve, images: map[string]*repo.Image{}}
	text := []byte(names.rewrite(file, parsed.EscapeToken, stages, globals))
	caps := pb.Caps.CapSet(slices.DeleteFunc(pb.Caps.All(), func(c *capspb.APICap) bool { return c.ID == string(pb.CapMergeOp) })) // so --link is a plain copy
	state, config, _, _, err := dockerfile2llb.Dockerfile2LLB(ctx, text, dockerfile2llb.ConvertOpt{
		Config:       dockerui.Config{BuildArgs: file.Args, Target: file.Target},
		MetaResolver: names, LLBCaps: &caps, SourceMap: llb.NewSourceMap(nil, "Dockerfile", "Dockerfile", text),
	})
	if err != nil {
		return nil, err
	}
	definition, err := state.Marshal(ctx)
	if err != nil {
		return nil, err
	}
	g, err := walk(definition.ToPB(), file.Secrets)
	if err != nil {
		return nil, err
	}
	if base := names.images[g.Base]; base != nil {
		g.Image = *base
	}
	g.configure(config)
	g.Notes = unusedArgs(file.Args, stages, globals)
	return g, nil
}

func (g *Graph) configure(from *dockerspec.DockerOCIImage) {
	c, to := from.Config, &g.Image
	to.Env, to.User, to.WorkDir = c.Env, cmp.Or(c.User, "root"), cmp.Or(c.WorkingDir, "/")
	to.Entrypoint, to.Cmd, to.Shell, to.OnBuild = c.Entrypoint, c.Cmd, c.Shell, c.OnBuild
	if g.SetsHealth = c.Healthcheck != nil; g.SetsHealth {
		to.Health = c.Healthcheck.Test
	}
	for _, entry := range from.History { // which a base comes without
		g.SetsCommand = g.SetsCommand || strings.HasPrefix(entry.CreatedBy, "CMD ") || strings.HasPrefix(entry.CreatedBy, "ENTRYPOINT ")
	}
}

func unusedArgs(given map[string]string, stages []instructions.Stage, declarations []instructions.ArgCommand) (notes []string) {
	for _, stage := range stages {
		for _, command := range stage.Commands {
			if declaration, ok := command.(*instructions.ArgCommand); ok {
				declarations = append(declarations, *declaration)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		declares := func(d instructions.ArgCommand) bool {
			return slices.ContainsFunc(d.Args, func(arg instructions.KeyValuePairOptional) bool { return arg.Key == name })
		}
		if !slices.ContainsFunc(declarations, declares) && !slices.Contains(proxyNames, strings.ToLower(name)) {
			notes = append(notes, fmt.Sprintf("The file has no ARG %s, so that build argument may do nothing", name))
		}
	}
	return notes
}

// Trees lists the images and templates that the graph reads, with "" for the empty tree, and the paths in the context.
func (g *Graph) Trees() (names, paths []string) {
	all := []Tree{g.Result}
	for _, step := range g.Steps {
		all = append(append(all, step.Base), step.Inputs...)
	}
	for _, tree := range all {
		if tree.Step == 0 && tree.Context == "" && !slices.Contains(names, tree.Name) {
			names = append(names, tree.Name)
		} else if tree.Context != "" && !slices.Contains(paths, tree.Context) {
			paths = append(paths, tree.Context)
		}
	}
	return names, paths
}
