package command

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"sync/atomic"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"aenv/cmd/aenv/internal/ui"
	"aenv/internal/textfile"
	"aenv/server/api"
)

func (a *app) warmCommand() *cobra.Command {
	var (
		size        size
		file, setUp string
		jobs        = count(4)
	)
	cmd := a.withNode(&cobra.Command{
		Use:   "warm [IMAGE...]",
		Short: "Import and boot images, so that their sandboxes start at once",
		Long: "Import and boot images, so that a sandbox that names one starts at once, at the size given here.\n" +
			"Each becomes a template under its whole name. It goes on past failures, and a second run does only what is left or has changed.",
		Example: "  aenv warm python:3.13 node:24\n  aenv warm --file tasks.txt --mem 4G --setup 'pip install pytest'",
	}, func(ctx context.Context, args []string) error {
		images, err := imagesToWarm(args, file)
		if err != nil {
			return err
		}
		recipe := api.Recipe{Dockerfile: true, NoAccount: true}
		if setUp != "" {
			recipe.Steps = []api.Step{{Type: api.StepRun, Args: []string{setUp}}}
		}
		var failed atomic.Int64
		var work errgroup.Group
		work.SetLimit(int(jobs))
		progress, results := ui.StartBar("Warming", len(images)), make([]warmed, len(images))
		for i, image := range images {
			work.Go(func() error {
				defer progress.Add(1)
				results[i].Image = image
				if err := a.warm(ctx, api.NewBuild{Name: image, CPUCount: given(size.cpus), MemoryMB: given(size.memory)}, recipe); err != nil && ctx.Err() == nil {
					failed.Add(1)
					results[i].Error = err.Error()
					progress.Println("aenv: " + image + ": " + ui.LogLine(strings.ReplaceAll(err.Error(), "\n", " | ")))
				}
				return ctx.Err()
			})
		}
		err = work.Wait()
		if progress.Finish(); err != nil {
			return err
		} else if a.format == asJSON {
			err = ui.JSON(os.Stdout, results)
		}
		if say("%d of %d images are warm.", int64(len(images))-failed.Load(), len(images)); failed.Load() > 0 {
			return failure{code: exitFailure}
		}
		return err
	})
	size.addTo(cmd)
	f := cmd.Flags()
	f.StringVarP(&file, "file", "f", "", "a `file` with an image on each line, and comments after #; - is stdin")
	f.StringVar(&setUp, "setup", "", "a shell `command` to run in each, whose files all its sandboxes get")
	f.VarP(&jobs, "jobs", "j", "how many are in progress at once")
	return cmd
}

type warmed struct {
	Image string `json:"image"`
	Error string `json:"error,omitempty"`
}

// imagesToWarm returns whole names, each once. It refuses a malformed one before any work has begun.
func imagesToWarm(args []string, file string) (images []string, err error) {
	var text string
	if file == stdio {
		text, err = textfile.Decode(os.Stdin)
	} else if file != "" {
		text, err = textfile.Read(file)
	}
	if err != nil {
		return nil, err
	}
	seen := map[string]bool{}
	for i, line := range append(args, strings.Split(text, "\n")...) {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		whole, err := api.WholeName(line)
		if err != nil && i < len(args) {
			return nil, misusef("%.300q is no image's name: %v", line, err)
		} else if err != nil {
			return nil, fmt.Errorf("%s:%d: %.300q is no image's name: %w", file, i-len(args)+1, line, err)
		} else if !seen[whole] {
			images, seen[whole] = append(images, whole), true
		}
	}
	if len(images) == 0 {
		return nil, misusef("there is no image in %s", cmp.Or(file, "the arguments, and no --file"))
	}
	return images, nil
}

func (a *app) warm(ctx context.Context, request api.NewBuild, recipe api.Recipe) error {
	recipe.FromImage = request.Name
	build, err := a.api.CreateBuild(ctx, request)
	if err != nil {
		return err
	} else if err := a.api.StartBuild(context.WithoutCancel(ctx), build.TemplateID, build.BuildID, recipe); err != nil { // so that none stays waiting
		return err
	}
	return a.api.WaitBuild(ctx, build.TemplateID, build.BuildID, nil)
}
