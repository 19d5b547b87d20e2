package main

import (
	"context"

	"github.com/spf13/cobra"

	"aenv/blockdev/overlaybd"
	"aenv/blockdev/registry"
	"aenv/repo"
)

func (a *app) publishCommand() *cobra.Command {
	var opts overlaybd.PublishOptions
	cmd := a.withRepo(&cobra.Command{
		Use:   "publish NAME docker://REF",
		Short: "Upload a root disk to a registry as an overlaybd-native image",
		Long: `Make REF an overlaybd-native image of the root disk of NAME, which may be a manifest
digest. Only the layers that the registry lacks are uploaded. Credentials are Docker's.`,
		Example: "  aenv-repo publish my-snapshot docker://registry.example/tasks/1234:v1",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		return a.runPublish(ctx, r, args[0], args[1], opts)
	})
	cmd.PreRunE = func(*cobra.Command, []string) error { return opts.Compression.Check() }
	compressionFlag(cmd, &opts.Compression)
	registryFlags(cmd, &opts.Registry)
	return cmd
}

func (a *app) runPublish(ctx context.Context, r *repo.Repo, name, reference string, opts overlaybd.PublishOptions) error {
	_, m, err := resolve(ctx, r, name)
	if err != nil {
		return err
	}
	p := startProgress("Publishing")
	opts.Progress = p.set
	result, err := overlaybd.Publish(ctx, r, m, reference, opts)
	p.finish()
	if err != nil {
		return err
	}
	return a.result(result, "Published %s as %s\nUploaded %d of %s (%s)",
		name, result.Image, result.UploadedLayers, count(result.Layers, "layer"), size(result.UploadedBytes))
}

func compressionFlag(cmd *cobra.Command, c *overlaybd.Compression) {
	cmd.Flags().StringVar((*string)(c), "compression", string(overlaybd.LZ4), "the `algorithm` for overlaybd layers: lz4, zstd or none")
}

func registryFlags(cmd *cobra.Command, o *registry.Options) {
	cmd.Flags().StringArrayVar(&o.Mirrors, "mirror", nil, "read from `[REGISTRY=]HOST[/PREFIX]` before the registry itself; may be repeated")
	cmd.Flags().StringSliceVar(&o.PlainHTTP, "plain-http", nil, "allow registries without TLS: all, or with = only these `HOSTS`")
	cmd.Flags().Lookup("plain-http").NoOptDefVal = "*"
}
