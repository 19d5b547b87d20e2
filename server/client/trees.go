package client

import (
	"context"
	"fmt"
	"net/http"

	"aenv/server/api"
)

// ForkSnapshot starts several sandboxes from a snapshot or a template. It reads neither in.TemplateID nor in.Secure.
func (c *Client) ForkSnapshot(ctx context.Context, snapshotID string, in api.SnapshotFork) ([]api.ForkResult, error) {
	in.TemplateID, in.Secure = "", nil
	return call[[]api.ForkResult](ctx, c, http.MethodPost, snapshotPath(snapshotID)+"/fork", in)
}

// Checkpoint notes a sandbox's present state, to go back to or to fork from.
func (c *Client) Checkpoint(ctx context.Context, id string, in api.NewCheckpoint) (api.Checkpoint, error) {
	return call[api.Checkpoint](ctx, c, http.MethodPost, sandboxPath(id)+"/checkpoints", in)
}

// Checkpoints lists a sandbox's checkpoints, oldest first.
func (c *Client) Checkpoints(ctx context.Context, id string) ([]api.Checkpoint, error) {
	return call[[]api.Checkpoint](ctx, c, http.MethodGet, sandboxPath(id)+"/checkpoints", nil)
}

// DeleteCheckpoint removes one checkpoint.
func (c *Client) DeleteCheckpoint(ctx context.Context, id string, checkpointID int) error {
	return c.do(ctx, http.MethodDelete, fmt.Sprint(sandboxPath(id), "/checkpoints/", checkpointID), nil)
}

// Rollback takes a sandbox back to a checkpoint, and leaves it running.
func (c *Client) Rollback(ctx context.Context, id string, in api.Rollback) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c, http.MethodPost, sandboxPath(id)+"/rollback", in)
}

// Lineage returns the family of a sandbox, or with the empty ID all families.
func (c *Client) Lineage(ctx context.Context, id string) ([]api.LineageNode, error) {
	return call[[]api.LineageNode](ctx, c, http.MethodGet, "/lineage?"+given("sandboxID", id).Encode(), nil)
}
