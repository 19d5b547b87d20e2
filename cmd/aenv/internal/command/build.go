package command

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/buildcontext"
	"aenv/cmd/aenv/internal/dockerfile"
	"aenv/internal/textfile"
	"aenv/server/api"
)

// source is a converted Dockerfile.
type source struct {
	dockerfile.Plan
	name string
}

func (a *app) buildCommand() *cobra.Command {
	b := &buildFlags{}
	buildArgs := pairs{inherit: true}
	var image string
	var pull bool
	cmd := a.withNode(&cobra.Command{
		Use:   "build [DOCKERFILE] [CONTEXT]",
		Short: "Build a template from a Dockerfile",
		Long: "Build a template from a Dockerfile: a file, a directory that holds one (default .), or - for stdin.\n" +
			"COPY reads from CONTEXT, which is the Dockerfile's directory unless it is given.\n" +
			"FROM names a template if the node has one of that name, and otherwise an image.",
		Example:           "  aenv build --name app\n  aenv build docker/test.Dockerfile . --name app:test --build-arg VERSION=2 --probe 8080",
		ValidArgsFunction: inTurn(localFiles, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)),
	}, func(ctx context.Context, args []string) error {
		if b.name == "" {
			return misusef("the template needs a --name")
		}
		s, err := a.convert(ctx, args, buildArgs.values)
		if err != nil {
			return err
		}
		recipe := api.Recipe{FromImage: cmp.Or(image, s.From), StartCmd: s.StartCmd}
		if b.start(s.StartCmd) != "" {
			recipe.ReadyCmd = s.ReadyCmd
		}
		if image == "" && !pull && !b.replaces(s.From) {
			if has, err := a.api.HasTemplate(ctx, s.From); err != nil {
				return err
			} else if has {
				recipe.FromImage, recipe.FromTemplate = "", s.From
				say("%s:%d: %s is a template of the node; --pull takes the image of that name instead", s.name, s.FromLine, s.From)
			}
		}
		for _, note := range s.Notes {
			say("%s", note)
		}
		return a.submit(ctx, b, recipe, s)
	})
	b.addTo(cmd, "(required)")
	cmd.Flags().Var(&buildArgs, "build-arg", "the value of an ARG, where a bare KEY passes on your variable; may be repeated")
	cmd.Flags().StringVar(&image, "image", "", "build on this `image`, whatever FROM says")
	cmd.Flags().BoolVar(&pull, "pull", false, "take FROM for an image, even if a template has that name")
	return cmd
}

// replaces reports whether the build would take a name's place. Building on
// such a name would pile each build on the last.
func (b *buildFlags) replaces(reference string) bool {
	name, tag, _ := strings.Cut(reference, ":")
	own := b.request()
	return name == own.Name && slices.Contains(own.Tags, cmp.Or(tag, api.DefaultTag))
}

func (a *app) convert(ctx context.Context, args []string, buildArgs map[string]string) (s *source, err error) {
	s = &source{name: append(args, ".")[0]}
	if info, err := os.Stat(s.name); err == nil && info.IsDir() {
		s.name = filepath.Join(s.name, "Dockerfile")
	}
	dir := filepath.Dir(s.name)
	if len(args) > 1 {
		dir = args[1]
	}
	var text string
	if s.name == stdio {
		s.name = "stdin"
		text, err = textfile.Decode(os.Stdin)
	} else {
		text, err = textfile.Read(s.name)
	}
	if err != nil {
		return nil, fmt.Errorf("the Dockerfile: %w", err)
	}
	o := dockerfile.Options{Name: s.name, Args: buildArgs, Arch: "amd64"}
	if o.Context, err = buildcontext.Open(dir, s.name); err != nil {
		return nil, err
	}
	// A service that only speaks E2B's API has no such route.
	if nodes, err := a.api.Nodes(ctx); err == nil && len(nodes) > 0 {
		o.Arch = dockerfile.GoArch(cmp.Or(nodes[0].MachineInfo.CPUArchitecture, o.Arch))
	}
	s.Plan, err = dockerfile.Convert(text, o)
	return s, err
}

// place names the line that a part of the build came from, if any.
func (s *source) place(step string) string {
	switch n, _ := strconv.Atoi(step); {
	case s == nil:
		return ""
	case step == api.PhaseBase:
		return fmt.Sprintf("%s:%d", s.name, s.FromLine)
	case n >= 1 && n <= len(s.Steps):
		return fmt.Sprintf("%s:%d", s.name, s.Steps[n-1].Line)
	}
	return ""
}
