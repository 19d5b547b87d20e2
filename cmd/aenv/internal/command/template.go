package command

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
)

func (a *app) templateCommand() *cobra.Command {
	return parent(&cobra.Command{Use: "template", Aliases: []string{"templates"}, Short: "List, watch and delete templates"},
		a.templateLsCommand(), a.templateWatchCommand(), a.templateRmCommand())
}

func (a *app) templateLsCommand() *cobra.Command {
	return a.withNode(&cobra.Command{
		Use:               "ls [TEMPLATE]",
		Aliases:           []string{"list"},
		Short:             "List the templates, or the builds and tags of one",
		ValidArgsFunction: inTurn(a.live(a.templateNames)),
	}, func(ctx context.Context, args []string) error {
		if len(args) > 0 {
			builds, err := a.api.Builds(ctx, args[0])
			if err != nil {
				return err
			}
			return list(a, builds, []string{"BUILD", "STATUS", "TAGS", "CREATED"}, func(b api.Build) []string {
				return []string{b.BuildID, b.Status, strings.Join(b.Tags, ","), ui.When(b.CreatedAt)}
			})
		}
		all, err := a.templates(ctx)
		if err != nil {
			return err
		}
		return list(a, all, []string{"TEMPLATE", "LAST BUILD", "CPUS", "MEMORY", "DISK", "UPDATED"}, func(t api.Template) []string {
			return []string{t.TemplateID, t.BuildStatus, fmt.Sprint(t.CPUCount), ui.Size(int64(t.MemoryMB) << 20), ui.Size(t.DiskSizeMB << 20), ui.When(t.UpdatedAt)}
		})
	})
}

// templates adds what other nodes of a cluster are at to the list of the one that answers.
func (a *app) templates(ctx context.Context) ([]api.Template, error) {
	busy, err := a.api.InProgress(ctx)
	if err != nil && !isStatus(err, http.StatusNotImplemented) { // as an older node answers
		return nil, err
	}
	all, err := a.api.Templates(ctx)
	for _, b := range busy {
		if at := slices.IndexFunc(all, func(t api.Template) bool { return t.TemplateID == b.TemplateID }); at < 0 {
			all = append(all, b)
		} else {
			all[at].BuildStatus = b.BuildStatus
		}
	}
	return all, err
}

func (a *app) templateWatchCommand() *cobra.Command {
	var timeout seconds
	cmd := a.withNode(&cobra.Command{
		Use:               "watch TEMPLATE [BUILD]",
		Short:             "Show the log of a template's latest build, until it ends",
		ValidArgsFunction: inTurn(a.live(a.templateNames)),
	}, func(ctx context.Context, args []string) error {
		name, _ := api.SplitName(args[0])
		builds, err := a.api.Builds(ctx, name)
		if err != nil {
			return err
		}
		prefix := append(args, "")[1]
		for _, b := range builds {
			if strings.HasPrefix(b.BuildID, prefix) {
				return a.watch(ctx, api.CreatedBuild{TemplateID: name, BuildID: b.BuildID, Tags: b.Tags}, timeout)
			}
		}
		return fmt.Errorf("%s has no such build; 'aenv template ls %s' lists them", name, name)
	})
	cmd.Flags().Var(&timeout, "timeout", "stop waiting after so long (default: never)")
	return cmd
}

func (a *app) templateRmCommand() *cobra.Command {
	return a.withNode(&cobra.Command{
		Use:               "rm TEMPLATE...",
		Aliases:           []string{"delete"},
		Short:             "Delete templates, or with NAME:TAG one tag; sandboxes made from them run on",
		ValidArgsFunction: a.live(a.templateNames),
	}, func(ctx context.Context, args []string) error {
		return each(a, args, func(name string) (outcome, error) {
			return outcome{name, "Deleted template " + name, map[string]string{"templateID": name}}, a.api.DeleteTemplate(ctx, name)
		})
	})
}
