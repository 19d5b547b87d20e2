package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/buildcontext"
	"aenv/internal/textfile"
	"aenv/server/api"
)

// maxSecret is BuildKit's limit.
const maxSecret = 500 << 10

func (a *app) buildCommand() *cobra.Command {
	b := &buildFlags{}
	buildArgs := pairs{inherit: true}
	file := api.Dockerfile{Secrets: map[string][]byte{}}
	cmd := a.withNode(&cobra.Command{
		Use:   "build [DOCKERFILE] [CONTEXT]",
		Short: "Build a template from a Dockerfile",
		Long: "Build a template from a Dockerfile: a file, a directory that holds one (default .), or - for stdin.\n" +
			"COPY reads from CONTEXT, which is the Dockerfile's directory unless it is given.\n" +
			"FROM names a template if the node has one of that name, and otherwise an image.",
		Example:           "  aenv build --name app\n  aenv build docker/test.Dockerfile . --name app:test --build-arg VERSION=2 --probe 8080",
		ValidArgsFunction: inTurn(localFiles, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)),
	}, func(ctx context.Context, args []string) error {
		if file.Args = buildArgs.values; b.name == "" {
			return misusef("the template needs a --name")
		}
		files, err := readDockerfile(&file, args)
		if err != nil {
			return err
		}
		return a.submit(ctx, b, api.Recipe{FromDockerfile: &file}, files)
	})
	b.addTo(cmd, "(required)")
	f := cmd.Flags()
	f.Var(&buildArgs, "build-arg", "the value of an ARG, where a bare KEY passes on your variable; may be repeated")
	f.StringVar(&file.Target, "target", "", "build this `stage`, and not the last")
	f.Func("secret", "give RUN --mount=type=secret `id=ID[,src=FILE or env=VARIABLE]`; may be repeated", func(text string) error { return addSecret(file.Secrets, text) })
	f.StringVar(&file.Image, "image", "", "build on this `image`, whatever the first FROM says")
	f.BoolVar(&file.Pull, "pull", false, "take FROM for an image, even if a template has that name")
	f.StringVar(&file.LoginHost, "registry-host", "", "the `registry` that --registry-user is for, if the images are in several")
	return cmd
}

// readDockerfile fills in the file's name and text, and returns its context.
func readDockerfile(file *api.Dockerfile, args []string) (_ *buildcontext.Context, err error) {
	file.Name = append(args, ".")[0]
	if info, err := os.Stat(file.Name); err == nil && info.IsDir() {
		file.Name = filepath.Join(file.Name, "Dockerfile")
	}
	dir := filepath.Dir(file.Name)
	if len(args) > 1 {
		dir = args[1]
	}
	if file.Name == stdio {
		file.Name = "stdin"
		file.Text, err = textfile.Decode(os.Stdin)
	} else {
		file.Text, err = textfile.Read(file.Name)
	}
	if err != nil {
		return nil, fmt.Errorf("the Dockerfile: %w", err)
	}
	return buildcontext.Open(dir, file.Name)
}

// addSecret reads a --secret as Docker does: a lone ID is a variable if that is set, and otherwise a file.
func addSecret(secrets map[string][]byte, text string) (err error) {
	fields := map[string]string{}
	for field := range strings.SplitSeq(text, ",") {
		key, value, _ := strings.Cut(field, "=")
		if key = strings.Replace(strings.ToLower(key), "source", "src", 1); !strings.Contains(" id src env type ", " "+key+" ") {
			return fmt.Errorf("%q is none of id=, src=, env= and type=", key)
		}
		fields[key] = value
	}
	id, source := fields["id"], cmp.Or(fields["env"], fields["src"], fields["id"])
	value, isSet := os.LookupEnv(source)
	switch fromVariable := fields["env"] != "" || fields["type"] == "env"; {
	case id == "":
		return errors.New("it needs id=ID")
	case fromVariable && !isSet:
		return fmt.Errorf("%s is not set here", source)
	case fromVariable || isSet && fields["src"] == "" && fields["type"] == "":
		secrets[id] = []byte(value)
	default:
		secrets[id], err = os.ReadFile(source)
	}
	if len(secrets[id]) > maxSecret {
		return fmt.Errorf("a secret has at most %d KiB", maxSecret>>10)
	}
	return err
}
