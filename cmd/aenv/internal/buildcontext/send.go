package buildcontext

import (
	"context"
	"fmt"
	"io"

	"aenv/cmd/aenv/internal/ui"
	"aenv/server/api"
	"aenv/server/client"
)

// Send uploads what a build needs and the node lacks, and notes the hashes in the recipe's Dockerfile.
func (c *Context) Send(ctx context.Context, node *client.Client, build api.CreatedBuild, recipe api.Recipe) error {
	paths, err := ui.While("Reading the Dockerfile", func() ([]string, error) { return node.ContextPaths(ctx, build.TemplateID, build.BuildID, recipe) })
	if err != nil {
		return err
	}
	recipe.FromDockerfile.Context = map[string]string{}
	for _, path := range paths {
		if recipe.FromDockerfile.Context[path], err = c.sendPart(ctx, node, build.TemplateID, path); err != nil {
			_ = node.StartBuild(context.WithoutCancel(ctx), build.TemplateID, build.BuildID, recipe) // it fails at once, and does not stay waiting
			return fmt.Errorf("%s of the context: %w", path, err)
		}
	}
	return nil
}

func (c *Context) sendPart(ctx context.Context, node *client.Client, template, path string) (hash string, _ error) {
	part, err := ui.While("Reading the context", func() (Part, error) { return c.Pack(ctx, path) })
	if err != nil {
		return "", err
	}
	defer part.Close()
	upload, err := node.FindUpload(ctx, template, part.Hash)
	if err != nil || upload.Present {
		return part.Hash, err
	}
	progress := ui.Start("Uploading", part.Size)
	defer progress.Finish()
	return part.Hash, node.Upload(ctx, upload, io.TeeReader(part.Reader(), progress), part.Size)
}
