package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/buildcontext"
	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
)

// buildFlags are those that pull and build share.
type buildFlags struct {
	size
	name, registryUser, init string
	room                     mebibytes
	tags                     []string
	startCmd, readyCmd       *string // nil leaves it to the Dockerfile
	noCache, detach          bool
	timeout                  seconds
}

func (b *buildFlags) addTo(cmd *cobra.Command, aboutName string) {
	f := cmd.Flags()
	f.StringVarP(&b.name, "name", "n", "", "the template's `name`, or NAME:TAG "+aboutName)
	f.StringSliceVarP(&b.tags, "tag", "t", nil, "further `tags` for this build")
	b.size.addTo(cmd)
	f.Func("start-cmd", "a shell `command` that is already running in each sandbox; '' for none", func(text string) error {
		b.startCmd = &text
		return nil
	})
	f.Func("ready-cmd", "a shell `command` that succeeds once the start command is ready", func(text string) error {
		b.readyCmd = &text
		return nil
	})
	f.Func("probe", "the start command is ready once this `port` accepts connections", func(text string) error {
		port, err := strconv.ParseUint(text, 10, 16)
		if err != nil || port == 0 {
			return errors.New("it must be a port from 1 to 65535")
		}
		b.readyCmd = new(listens(port))
		return nil
	})
	f.StringVar(&b.init, "init", "", "have the image's entrypoint or its systemd running in each sandbox; none drops what the base runs")
	completeFlag(cmd, "init", choices(api.InitEntrypoint, api.InitSystemd, api.InitNone))
	f.Var(&b.room, "free-disk", "make the disk larger, so that this much is free, in MiB or such as 20G")
	f.StringVar(&b.registryUser, "registry-user", "", "log in to the image's registry as this `user`; the password is asked for, or read from stdin")
	f.BoolVar(&b.noCache, "no-cache", false, "run every step anew")
	f.BoolVarP(&b.detach, "detach", "d", false, "return once the build has begun")
	f.Var(&b.timeout, "timeout", "stop waiting after so long (default: never)")
	cmd.MarkFlagsMutuallyExclusive("ready-cmd", "probe")
	cmd.MarkFlagsMutuallyExclusive("detach", "timeout")
}

// listens returns a command that succeeds once a TCP port is listened on. Any shell can run it.
func listens(port uint64) string {
	return fmt.Sprintf(`for f in /proc/net/tcp /proc/net/tcp6; do [ -r $f ] || continue; `+
		`while read -r n at peer state rest; do case $at/$state in *:%04X/0A) exit 0;; esac; done <$f; done; echo nothing listens on port %[1]d; exit 1`, port)
}

func (b *buildFlags) request() api.NewBuild {
	name, tag := api.SplitName(b.name)
	tags := []string{cmp.Or(tag, api.DefaultTag)}
	for _, tag := range b.tags {
		if !slices.Contains(tags, tag) {
			tags = append(tags, tag)
		}
	}
	return api.NewBuild{Name: name, Tags: tags, CPUCount: given(b.cpus), MemoryMB: given(b.memory), MinFreeDiskMB: given(b.room)}
}

// submit carries out a build. files is the context of its Dockerfile, if it has one.
func (a *app) submit(ctx context.Context, b *buildFlags, recipe api.Recipe, files *buildcontext.Context) (err error) {
	recipe.Dockerfile, recipe.Force, recipe.Init = true, b.noCache, b.init
	recipe.StartCmd, recipe.ReadyCmd = *cmp.Or(b.startCmd, new("")), *cmp.Or(b.readyCmd, new(""))
	recipe.IgnoreCmd, recipe.IgnoreHealthCheck = b.startCmd != nil, b.readyCmd != nil
	if b.registryUser != "" {
		recipe.Registry = &api.RegistryLogin{Type: "registry", Username: b.registryUser}
		if recipe.Registry.Password, err = secret(ctx, "registry password"); err != nil {
			return err
		}
	}
	build, err := a.api.CreateBuild(ctx, b.request())
	if err == nil && files != nil {
		err = files.Send(ctx, a.api, build, recipe)
	}
	if err == nil {
		err = a.api.StartBuild(ctx, build.TemplateID, build.BuildID, recipe)
	}
	if err != nil {
		return err
	}
	if b.detach {
		return a.print(outcome{reference(build), fmt.Sprintf("Building %s; 'aenv template watch %s' follows it", reference(build), build.TemplateID), build})
	}
	return a.watch(ctx, build, b.timeout)
}

// reference is what starts a sandbox from a build.
func reference(b api.CreatedBuild) string {
	if len(b.Tags) == 0 || slices.Contains(b.Tags, api.DefaultTag) {
		return b.TemplateID
	}
	return b.TemplateID + ":" + b.Tags[0]
}

// watch shows a build's log on stderr until it ends.
func (a *app) watch(ctx context.Context, build api.CreatedBuild, timeout seconds) error {
	if timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout.duration())
		defer cancel()
	}
	began, progress := time.Now(), ui.Start("Building "+reference(build), 0)
	err := a.api.WaitBuild(ctx, build.TemplateID, build.BuildID, func(entry api.BuildLogEntry) {
		if entry.Level == "debug" {
			return
		}
		for line := range strings.SplitSeq(strings.TrimRight(entry.Message, "\n"), "\n") {
			progress.Println(ui.LogLine(line))
		}
	})
	progress.Finish()
	if err != nil && ctx.Err() != nil {
		say("The build goes on; 'aenv template watch %s' follows it.", build.TemplateID)
		return fmt.Errorf("the build did not end within %s", ui.Span(timeout.duration()))
	} else if err != nil {
		return err
	}
	return a.print(outcome{reference(build), fmt.Sprintf("Template %s is ready after %s", reference(build), ui.Span(time.Since(began))), build})
}
