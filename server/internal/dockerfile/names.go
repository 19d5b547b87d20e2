package dockerfile

import (
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/distribution/reference"
	"github.com/moby/buildkit/client/llb/sourceresolver"
	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/opencontainers/go-digest"

	"aenv/repo"
	"aenv/server/api"
)

// disguise begins a reference that holds, in hex, a name which BuildKit would refuse, as a template's may be.
const disguise = "template.invalid/"

// names answers BuildKit's questions about bases.
type names struct {
	resolve Resolver
	mu      sync.Mutex
	images  map[string]*repo.Image
}

// rewrite returns the text with file.Image as its first base, and with names in disguise. Each line keeps its number.
func (*names) rewrite(file api.Dockerfile, escape rune, stages []instructions.Stage, globals []instructions.ArgCommand) string {
	lex, lines := shell.NewLex(escape), strings.Split(file.Text, "\n")
	var variables []string
	expand := func(word string) string {
		word, _, _ = lex.ProcessWord(word, shell.EnvsFromSlice(variables)) // BuildKit reports what is wrong with it
		return word
	}
	for _, declaration := range globals {
		for _, arg := range declaration.Args {
			variables = append(variables, arg.Key+"="+cmp.Or(file.Args[arg.Key], expand(arg.ValueString())))
		}
	}
	for i, stage := range stages {
		name := expand(stage.BaseName)
		_, refused := reference.ParseNormalizedNamed(name)
		if i == 0 && file.Image != "" {
			name = file.Image
		} else if refused == nil || repo.CheckName(name) != nil || slices.ContainsFunc(stages[:i], func(s instructions.Stage) bool { return strings.EqualFold(s.Name, name) }) {
			continue
		}
		own := lines[stage.Location[0].Start.Line-1 : stage.Location[len(stage.Location)-1].End.Line]
		clear(own)
		own[0] = fmt.Sprintf("FROM %s%x", disguise, name)
		if stage.Name != "" {
			own[0] += " AS " + stage.Name
		}
	}
	return strings.Join(lines, "\n")
}

// plainName spells a reference as people write it.
func plainName(ref string) string {
	if named, err := reference.ParseNormalizedNamed(ref); err == nil {
		ref = strings.TrimSuffix(reference.FamiliarString(named), ":latest")
	}
	if digits, ok := strings.CutPrefix(ref, disguise); ok {
		if name, err := hex.DecodeString(digits); err == nil {
			return string(name)
		}
	}
	return ref
}

// ResolveImageConfig is for BuildKit.
func (n *names) ResolveImageConfig(ctx context.Context, ref string, options sourceresolver.Opt) (string, digest.Digest, []byte, error) {
	if p := options.ImageOpt.Platform; p.OS != "linux" || p.Architecture != runtime.GOARCH {
		return "", "", nil, fmt.Errorf("--platform=%s/%s is not supported: the node runs linux/%s", p.OS, p.Architecture, runtime.GOARCH)
	}
	name := plainName(ref)
	image, err := n.resolve(ctx, name)
	if err != nil {
		return "", "", nil, err
	}
	image = cmp.Or(image, new(repo.Image))
	n.mu.Lock()
	defer n.mu.Unlock()
	n.images[name] = image

	var config dockerspec.DockerOCIImage
	config.OS, config.Architecture = "linux", runtime.GOARCH
	config.RootFS.DiffIDs = []digest.Digest{digest.FromString(name)} // or else it counts as empty
	c := &config.Config
	c.Env, c.User, c.WorkingDir, c.Entrypoint, c.Cmd, c.Shell, c.OnBuild = image.Env, image.User, image.WorkDir, image.Entrypoint, image.Cmd, image.Shell, image.OnBuild
	text, err := json.Marshal(config)
	return ref, "", text, err
}
