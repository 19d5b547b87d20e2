package command

import (
	"context"
	"path"
	"strings"

	"github.com/spf13/cobra"

	"aenv/server/api"
)

func (a *app) pullCommand() *cobra.Command {
	b := &buildFlags{}
	cmd := a.withNode(&cobra.Command{
		Use:   "pull IMAGE",
		Short: "Make a template of an image",
		Long: "Make a template of an image in a registry. It takes the last part of the image's name,\n" +
			"and the image's tag besides the default one: python:3.13 becomes python and python:3.13.",
		Example: "  aenv pull python:3.13-slim\n  aenv pull nginx --name web --start-cmd nginx --probe 80",
	}, func(ctx context.Context, args []string) error {
		image := strings.TrimPrefix(args[0], "docker://")
		recipe := api.Recipe{FromImage: image, KeepOtherImages: b.name == ""}
		if b.name == "" {
			var tags []string
			b.name, tags = nameOf(image)
			b.tags = append(tags, b.tags...)
		}
		return a.submit(ctx, b, recipe, nil)
	})
	b.addTo(cmd, "(default: from the image's)")
	return cmd
}

// nameOf returns the name of an image's template, and its tags besides the default one.
func nameOf(image string) (name string, tags []string) {
	image, _, _ = strings.Cut(image, "@")
	name, tag, _ := strings.Cut(path.Base(image), ":")
	if tag == "" || tag == "latest" {
		return name, nil
	}
	return name, []string{tag}
}
